#include "devices/sim/device.hpp"

#include <deque>

#include "devices/sim/fabric.hpp"

namespace tilewire::sim {

using kernels::Ending;

Device::Device(std::shared_ptr<World> world, Owner owner, Bytes arenas, uint64_t space,
               std::optional<int> cores)
    : world_(std::move(world)),
      owner_(std::move(owner)),
      memory_(*world_, arenas, space),
      cores_(cores) {}

Device::~Device() = default;

Fabric& Device::fabric() {
  if (!fabric_) fabric_ = std::make_unique<Fabric>(*world_, owner_, memory_);
  return *fabric_;
}

uint32_t Device::choose_cores() {
  constexpr uint64_t kMostByChance = 4;
  const World::Lock lock(*world_);
  return cores_ ? *cores_ : 1 + world_->draw(kMostByChance);
}

Ending Device::run(const Launch& launch, const std::function<Stepper(void*)>& make) {
  const World::Lock lock(*world_);
  Cluster cluster(*world_, memory_, launch.cores, launch.cores * launch.shared_bytes,
                  launch.uses_windows);
  uint32_t running = launch.cores;
  Ending first = Ending::kDone;
  const auto ended = [&](Ending ending) {
    --running;
    if (first == Ending::kDone) first = ending;
  };
  std::deque<Runner> runners;
  for (uint32_t index = 0; index < launch.cores; ++index) {
    runners.emplace_back(*world_, owner_, cluster, index,
                         Runner::Task{make(cluster.shared()), launch.scratch_bytes,
                                      launch.supervisor, launch.timeout_ns, ended});
  }
  // Cores that are still running after a failure just vanish, and so do their writes.
  const auto end_writes = [&] { return fabric_ ? fabric_->end(cluster) : std::nullopt; };
  try {
    world_->run([&] { return running == 0 || first != Ending::kDone; }, owner_, *launch.supervisor);
  } catch (...) {
    end_writes();
    throw;
  }
  const std::optional<std::string> fault = end_writes();
  if (!fault || first != Ending::kDone) return first;
  owner_.fail({TW_DEVICE_FAULT, fmt::format("rank {}: {} (TILEWIRE_SIM_SEED={})", world_->rank(),
                                            *fault, world_->seed())});
  return Ending::kStopped;
}

}  // namespace tilewire::sim
