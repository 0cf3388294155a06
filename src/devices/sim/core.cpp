#include "devices/sim/core.hpp"

#include <utility>

#include "base/float_mode.hpp"

namespace tilewire::sim {

using kernels::Step;

Runner::Runner(World& world, const Owner& owner, Cluster& cluster, uint32_t index, Task task)
    : world_(world),
      index_(index),
      task_(std::move(task)),
      processor_(cluster, index, task_.scratch_bytes),
      watchdog_(task_.timeout_ns),
      part_(world, *this, owner) {
  const World::Lock lock(world);
  watchdog_.ends(*this, Step::kBlocked);  // The wait for its first turn counts too.
}

Step Runner::step() {
  try {
    return advance();
  } catch (const std::exception&) {
    ending_ = kernels::Ending::kStopped;
    const Failure failure = Failure::current();
    if (failure.status() != TW_DEVICE_FAULT) throw;
    fail(TW_DEVICE_FAULT, "rank {}, core {} {}", world_.rank(), index_, failure.what());
  }
}

Step Runner::advance() {
  if (world_.draw(2) == 0 && processor_.deliver()) return Step::kAdvanced;
  const IeeeMode mode;
  Core core(processor_);
  const Step step = task_.step(core);
  processor_.publish_debts();
  if (step == Step::kDone) processor_.check_finished();
  alarm_ns_.reset();
  if (watchdog_.ends(*this, step)) {
    ending_ = watchdog_.ending();
    return Step::kDone;
  }
  return alarm_ns_ && !processor_.deliver() ? Step::kBlocked : Step::kAdvanced;
}

void Runner::idle(int64_t waited_ns) {
  alarm_ns_ = task_.timeout_ns == kNever ? kNever : now_ns() + (task_.timeout_ns - waited_ns);
}

}  // namespace tilewire::sim
