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
    task_.ended(kernels::Ending::kStopped);
    const Failure failure = Failure::current();
    if (failure.status() != TW_DEVICE_FAULT) throw;
    fail(TW_DEVICE_FAULT, "rank {}, core {} {}", world_.rank(), index_, failure.what());
  }
}

Step Runner::advance() {
  if (now_ns() < paused_until_ns_) return Step::kBlocked;
  if (finished_) return end(kernels::Ending::kDone);
  if (world_.draw(2) == 0 && processor_.deliver()) return Step::kAdvanced;
  const IeeeMode mode;
  Core core(processor_);
  const Step step = task_.step(core);
  // Gives those whom it has misled the time to act on it.
  if (processor_.publish_debts()) paused_until_ns_ = now_ns() + kMomentNs;
  if (step == Step::kDone) {
    processor_.check_finished();
    finished_ = true;
    return Step::kAdvanced;
  }
  alarm_ns_.reset();
  if (watchdog_.ends(*this, step)) return end(watchdog_.ending());
  return alarm_ns_ && !processor_.deliver() ? Step::kBlocked : Step::kAdvanced;
}

Step Runner::end(kernels::Ending ending) const {
  task_.ended(ending);
  return Step::kDone;
}

int64_t Runner::alarm_ns() const {
  return now_ns() <= paused_until_ns_ ? paused_until_ns_ : alarm_ns_.value_or(now_ns());
}

void Runner::idle(int64_t waited_ns) {
  alarm_ns_ = task_.timeout_ns == kNever ? kNever : now_ns() + (task_.timeout_ns - waited_ns);
}

}  // namespace tilewire::sim
