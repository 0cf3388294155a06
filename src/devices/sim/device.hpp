// A communicator's simulated device: it runs kernels on cores whose caches are not coherent.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "base/supervisor.hpp"
#include "devices/sim/core.hpp"
#include "devices/sim/memory.hpp"
#include "devices/sim/world.hpp"

namespace tilewire::sim {

class Fabric;

class Device {
 public:
  struct Launch {
    uint32_t cores = 1;
    size_t scratch_bytes = 0;
    size_t shared_bytes = 0;  // for each core
    Supervisor* supervisor = nullptr;
    int64_t timeout_ns = 0;
    bool uses_windows = false;  // It may load what other ranks write there.
  };

  // `cores` run the library's kernels; if empty, the seed chooses for each launch.
  Device(std::shared_ptr<World> world, Owner owner, Bytes arenas, uint64_t space,
         std::optional<int> cores);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  [[nodiscard]] World& world() const { return *world_; }
  [[nodiscard]] const Owner& owner() const { return owner_; }
  [[nodiscard]] Memory& memory() { return memory_; }
  // The engine of its queue pairs, which starts on first need. Needs the World's Lock.
  [[nodiscard]] Fabric& fabric();

  [[nodiscard]] uint32_t choose_cores();

  // Runs to its end what `make(shared)` gives each core. Returns the first ending but kDone, if
  // there is one.
  kernels::Ending run(const Launch& launch, const std::function<Stepper(void* shared)>& make);

  template <class Kernel, class Link>
  kernels::Ending run(const Launch& launch, const Link& link, const typename Kernel::Args& args) {
    return run(launch, [&](void* shared) -> Stepper {
      // Made in the first step, because making it may already access memory.
      return [&, shared, kernel = std::optional<Kernel>()](Core& core) mutable {
        return (kernel ? *kernel : kernel.emplace(core, link, args, shared)).step(core);
      };
    });
  }

 private:
  std::shared_ptr<World> world_;
  Owner owner_;
  Memory memory_;
  std::optional<int> cores_;
  std::unique_ptr<Fabric> fabric_;
};

}  // namespace tilewire::sim
