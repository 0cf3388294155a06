#include "devices/sim/device.hpp"

#include <deque>

namespace tilewire::sim {

using kernels::Ending;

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
  // Cores that are still running after a failure just vanish.
  world_->run([&] { return running == 0 || first != Ending::kDone; }, owner_, *launch.supervisor);
  return first;
}

}  // namespace tilewire::sim
