#include "devices/sim/device.hpp"

#include <algorithm>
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
  Cluster cluster(*world_, memory_, launch.cores, launch.cores * launch.shared_bytes);
  std::deque<Runner> runners;
  for (uint32_t index = 0; index < launch.cores; ++index) {
    runners.emplace_back(*world_, owner_, cluster, index,
                         Runner::Task{make(cluster.shared()), launch.scratch_bytes,
                                      launch.supervisor, launch.timeout_ns});
  }
  const auto ended = [](const Runner& runner) { return runner.ending().has_value(); };
  const auto failed = [](const Runner& runner) {
    return runner.ending().value_or(Ending::kDone) != Ending::kDone;
  };
  // Cores that are still running after a failure just vanish.
  world_->run(
      [&] { return std::ranges::all_of(runners, ended) || std::ranges::any_of(runners, failed); },
      owner_, *launch.supervisor);
  const auto first = std::ranges::find_if(runners, failed);
  return first == runners.end() ? Ending::kDone : first->ending().value_or(Ending::kStopped);
}

}  // namespace tilewire::sim
