// A simulated core that runs one kernel.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "base/supervisor.hpp"
#include "devices/sim/actor.hpp"
#include "devices/sim/processor.hpp"
#include "tilewire/host/cores.hpp"

namespace tilewire::sim {

// The Core (see tilewire/kernels/core.hpp) that kernels get. It is only a view of a Processor.
class Core : public host::SimCore {
 public:
  explicit Core(Processor& processor) : SimCore(processor.identity(), processor) {}

  using SimCore::server;
};

using Stepper = std::function<kernels::Step(Core&)>;

// Steps a kernel on a Processor, as kernels::run does on a thread.
class Runner final : public Actor {
 public:
  struct Task {
    Stepper step;
    size_t scratch_bytes;
    Supervisor* supervisor;
    int64_t timeout_ns;
    std::function<void(kernels::Ending)> ended;  // A fault counts as a stop.
  };

  Runner(World& world, const Owner& owner, Cluster& cluster, uint32_t index, Task task);

  kernels::Step step() override;
  [[nodiscard]] int64_t alarm_ns() const override;
  [[nodiscard]] std::optional<uint32_t> core_index() const override { return index_; }
  [[nodiscard]] std::string wait() const override { return processor_.wait(); }

  // For kernels::Watchdog. Cores step one at a time, so each may ask what a leader does.
  [[nodiscard]] int64_t now_ns() const { return world_.now_ns(); }
  [[nodiscard]] bool stopped() const { return task_.supervisor->stopped(true); }
  void idle(int64_t waited_ns);
  static void busy() {}

 private:
  kernels::Step advance();
  [[nodiscard]] kernels::Step end(kernels::Ending ending) const;

  World& world_;
  uint32_t index_;
  Task task_;
  Processor processor_;
  kernels::Watchdog watchdog_;
  std::optional<int64_t> alarm_ns_;  // while it is blocked
  int64_t paused_until_ns_ = -1;
  bool finished_ = false;
  World::Part part_;
};

}  // namespace tilewire::sim
