#include "comm/background.hpp"

#include <sched.h>

#include <algorithm>
#include <chrono>

#include "base/thread.hpp"
#include "comm/collective.hpp"
#include "comm/wait.hpp"

namespace tilewire {
namespace {

// A waiter may share its core with the thread that runs the call, so it never spins, and sleeps
// once waking adds little.
constexpr int64_t kYieldNs = 200'000;
// Nothing announces that a simulation has begun to run free.
constexpr std::chrono::milliseconds kFreePoll{5};

// Calls on a broken communicator end soon, and nothing may cut that short.
class Deaf final : public Supervisor {
 public:
  bool stopped(bool /*leader*/) override { return false; }
  void woke() override {}
  void abandon() override {}
};

}  // namespace

// A second thread would end the replay by seed. So on sim a call runs when it is needed: in a
// finish or a later collective call, or here for a task that has deferred on it. If nothing can
// move without it, the ranks run free, and the thread takes over.
class Background::Simulated final : public sim::Actor {
 public:
  Simulated(Background& background, sim::Device& device)
      : background_(background), part_(device.world(), *this, device.owner()) {}

  kernels::Step step() override {
    std::unique_lock lock(background_.mutex_);
    const uint64_t expected = background_.expected_;
    lock.unlock();
    StartedCall* call = background_.take(expected);
    if (call == nullptr) return kernels::Step::kBlocked;
    background_.run(*call);
    return kernels::Step::kAdvanced;
  }

  [[nodiscard]] bool watches_host() const override {
    const std::scoped_lock lock(background_.mutex_);
    return background_.has_next();
  }

 private:
  Background& background_;
  sim::World::Part part_;
};

Background::Background(Communicator& comm) : comm_(comm) {}

Background::~Background() { close(); }

std::pmr::memory_resource& Background::open() {
  std::call_once(opened_, [this] {
    memory_.emplace();
    if (comm_.gpu() != nullptr) return;
    if (sim::Device* sim = comm_.sim()) simulated_ = std::make_unique<Simulated>(*this, *sim);
    const std::scoped_lock lock(mutex_);
    thread_ = start_thread("tilewire-call", [this] { serve(); });
  });
  return *memory_;  // NOLINT(bugprone-unchecked-optional-access): made above
}

void Background::serve() {
  works_in_background = true;
  for (;;) {
    std::unique_lock lock(mutex_);
    work_.wait(lock, [this] { return closed_ || has_next(); });
    if (closed_) return;
    if (simulated_ && !comm_.sim()->world().free()) {
      work_.wait_for(lock, kFreePoll);
      continue;
    }
    lock.unlock();
    if (StartedCall* call = take(UINT64_MAX)) run(*call);
  }
}

void Background::start(StartedCall& call) {
  if (comm_.gpu() != nullptr) {
    try {
      Collective frame(comm_);
      call.run(frame);
    } catch (const std::exception&) {
      call.failure_ = Failure::current();
    }
    return;
  }
  {
    const std::scoped_lock lock(mutex_);
    call.number_ = started_.fetch_add(1, std::memory_order_relaxed) + 1;  // See catch_up.
    (first_ == nullptr ? first_ : last_->next_) = &call;
    last_ = &call;
  }
  work_.notify_one();
}

bool Background::has_next() const {
  // Relaxed, wherever the mutex is held: it orders one runner's work before the next one's.
  return first_ != nullptr && runner_.load(std::memory_order_relaxed) == std::thread::id();
}

// The next call, which this thread must then run; null if it is not free or is past `up_to`.
StartedCall* Background::take(uint64_t up_to) {
  const std::scoped_lock lock(mutex_);
  if (!has_next() || first_->number_ > up_to) return nullptr;
  runner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  return std::exchange(first_, first_->next_);
}

// Returns whether this thread was interrupted, which only its own caller may report.
bool Background::run(StartedCall& call) {
  struct Ending {
    ~Ending() { background.end(); }
    Background& background;
  } const ending{*this};
  try {
    Collective frame(comm_);
    call.run(frame);
    return false;
  } catch (const std::exception&) {
    const Failure failure = Failure::current();
    const bool interrupted = failure.status() == TW_INTERRUPTED;
    // Not a plain copy, which shares its text by a count that ThreadSanitizer cannot see.
    call.failure_ = interrupted ? comm_.health().cause()
                                : Failure(failure.status(), failure.what(), failure.origin());
    return interrupted;
  } catch (...) {  // The thread is being cancelled.
    comm_.abort();
    call.failure_ = comm_.health().cause();
    throw;
  }
}

void Background::end() {
  std::unique_lock lock(mutex_);
  runner_.store({}, std::memory_order_relaxed);
  // Release: pairs with the acquire in has_ended, and with the scheduler's poll.
  __atomic_fetch_add(&ended_, 1, __ATOMIC_RELEASE);
  const bool more = first_ != nullptr;
  lock.unlock();
  if (more) work_.notify_one();
  Bell::fence();
  ended_bell_.ring();
  comm_.link().bell(comm_.rank()).ring();
}

void Background::expect(const StartedCall& call) {
  const std::scoped_lock lock(mutex_);
  expected_ = std::max(expected_, call.number_);
}

void Background::check_can_finish(const StartedCall& call) {
  if (has_ended(call.number_) || !runs_here()) return;
  fail(TW_UNSUPPORTED,
       "this thread is in the middle of a started call, so it cannot wait for this one, which is "
       "still pending; a task can defer on it instead");
}

void Background::finish(const StartedCall& call) {
  if (!has_ended(call.number_)) await(call.number_);
  if (call.failure_) throw Failure(*call.failure_);
}

// Needs no deadline: the calls' own waits have one, and an interrupt ends those too.
void Background::await(uint64_t number) {
  Wait wait(comm_, {});
  bool interrupted = false;
  try {
    interrupted = work_until(number, wait);
  } catch (...) {  // From the caller's interrupt callback, or a cancellation of its thread.
    comm_.abort();
    drain();
    throw;
  }
  if (interrupted || wait.interrupted()) fail(TW_INTERRUPTED, "interrupted");
}

// Returns whether a call that this thread ran was interrupted.
bool Background::work_until(uint64_t number, Supervisor& supervisor) {
  bool interrupted = false;
  while (!has_ended(number)) {
    if (StartedCall* call = take(number)) {
      interrupted |= run(*call);
    } else {
      rest(number, supervisor);
    }
  }
  return interrupted;
}

// While another thread runs a call.
void Background::rest(uint64_t number, Supervisor& supervisor) {
  if (sim::Device* sim = comm_.sim()) {
    // A task holds the simulation's lock, which that thread needs and only this wait lets go.
    const auto over = [&] {
      const std::scoped_lock lock(mutex_);
      return has_ended(number) || has_next();
    };
    sim->world().run(over, sim->owner(), supervisor);
    return;
  }
  const int64_t yield_ns = std::min(kYieldNs, comm_.heritage().budget.waiting().yield_ns);
  for (const int64_t until = now_ns() + yield_ns; now_ns() < until; sched_yield()) {
    if (has_ended(number)) return;
  }
  const uint32_t ticket = ended_bell_.listen();
  if (!has_ended(number)) static_cast<void>(ended_bell_.sleep(ticket, kLongestSleepNs));
  ended_bell_.stop_listening();
  if (!has_ended(number)) supervisor.woke();
}

void Background::drain() {
  Deaf supervisor;
  work_until(started_.load(std::memory_order_relaxed), supervisor);  // See catch_up.
}

void Background::close() {
  if (runs_here()) return;  // From a signal handler or a task. That call ends when they return.
  drain();
  std::unique_lock lock(mutex_);
  closed_ = true;
  std::thread thread = std::move(thread_);
  lock.unlock();
  work_.notify_one();
  if (thread.joinable()) thread.join();
}

}  // namespace tilewire
