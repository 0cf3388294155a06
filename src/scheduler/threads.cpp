#include "scheduler/threads.hpp"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <utility>

#include "base/thread.hpp"

namespace tilewire::scheduler {
namespace {

using kernels::Step;

// Reading the clock costs as much as an empty task, so a run of those does it less often.
constexpr uint32_t kLongestStride = 16;
constexpr int64_t kLookNs = 4'000;
// A busy worker polls this often, and one condition for each kPollShareNs that it has worked. So
// polling takes a few per cent of its time, however many conditions wait.
constexpr int64_t kPollNs = 10'000;
constexpr int64_t kPollShareNs = 512;
constexpr size_t kNewest = 16;
// An idle worker looks for tasks again after this many.
constexpr size_t kSlice = 128;
// A spare with nothing to watch sleeps after this, and leaves the core to the program.
constexpr int64_t kLingerNs = 200'000;
// Conditions that ring no bell are polled after an eighth of the time waited, within these bounds.
constexpr int64_t kShortestNapNs = 50'000;
constexpr int64_t kLongestNapNs = 10 * kNsPerMs;
constexpr int64_t kHourNs = 3'600'000 * kNsPerMs;

// Passing the graph from core to core takes longer than a short task does, so a spare that only
// finds such tasks would slow down the thread that is at work. It stands back for a while instead.
class Thrift {
 public:
  // For each visit that it shared, with the time that it then spent away from the graph.
  void visited(int64_t away_ns) { credit_ns_ = std::min(credit_ns_ + away_ns - kVisitNs, kMostNs); }
  [[nodiscard]] bool in_debt() const { return credit_ns_ < 0; }
  void stand_back() {
    std::this_thread::sleep_for(std::chrono::nanoseconds(kStandBackNs));
    credit_ns_ = kVisitNs;
  }

 private:
  static constexpr int64_t kVisitNs = 1'000;
  static constexpr int64_t kMostNs = 16 * kVisitNs;
  static constexpr int64_t kStandBackNs = 50'000;

  int64_t credit_ns_ = kVisitNs;
};

}  // namespace

// What ends a caller's work other than its goal.
class Threads::Caller {
 public:
  // With no `wait`, nothing interrupts it.
  Caller(const Communicator& comm, Board& board, int64_t timeout_ns, Wait* wait)
      : asked_ns_(now_ns()),
        deadline_(comm, board, timeout_ns, asked_ns_),
        wait_(wait),
        punctual_(timeout_ns != 0) {}

  // It looks at the clock after every task, since long ones may follow a run of short ones.
  [[nodiscard]] bool punctual() const { return punctual_; }
  [[nodiscard]] bool gave_up() const { return gave_up_; }
  [[nodiscard]] int64_t alarm_ns(int64_t now) const {
    return std::min(deadline_.at_ns(), now + kLongestSleepNs);
  }

  enum class After : uint8_t { kWork, kSpin, kSleep };
  void look(int64_t now, After after) {
    if (wait_ != nullptr && (after == After::kSleep || now - asked_ns_ >= kLongestSleepNs)) {
      asked_ns_ = now;
      wait_->woke();
      gave_up_ |= wait_->interrupted();
    }
    gave_up_ |= deadline_.passed(now, after == After::kWork);
  }

 private:
  int64_t asked_ns_;
  Deadline deadline_;
  Wait* wait_;
  bool punctual_;
  bool gave_up_ = false;
};

// An idler's time on the Board: it spins, then offers its core to others, then sleeps.
class Threads::Nap {
 public:
  Nap(Board& board, Idler& idler, Bell& bell, cpu::Waiting waiting)
      : board_(board), idler_(idler), bell_(bell), waiting_(waiting) {}
  Nap(const Nap&) = delete;
  Nap& operator=(const Nap&) = delete;
  ~Nap() {
    if (listening_) bell_.stop_listening();
    board_.unpark(idler_);
  }

  // Whether the next pass() sleeps.
  [[nodiscard]] bool sleepy() const { return listening_; }

  void pass(int64_t waited_ns, int64_t longest_ns) {
    if (waited_ns < waiting_.spin_ns) {
      hwy::Pause();
    } else if (waited_ns < waiting_.yield_ns) {
      sched_yield();
    } else if (!listening_) {
      listening_ = true;
      ticket_ = bell_.listen();  // The caller looks once more before the sleep.
      board_.doze(idler_, bell_);
    } else {
      ticket_ = bell_.sleep(ticket_, std::max<int64_t>(longest_ns, 0));
    }
  }

 private:
  Board& board_;
  Idler& idler_;
  Bell& bell_;
  cpu::Waiting waiting_;
  bool listening_ = false;
  uint32_t ticket_ = 0;
};

Threads::Threads(std::shared_ptr<Communicator> comm, Board& board,
                 std::span<const tw_condition_kind> kinds, uint32_t workers)
    : Crew(std::move(comm), board, kinds),
      waiting_(this->comm().heritage().budget.waiting()),
      ranks_bell_(this->comm().link().bell(this->comm().rank())),
      watch_(this->comm(), board, this->kinds()) {
  while (seats_.size() < workers) {
    watch_.add(seats_.emplace_back(board, this->kinds(), first_position()).worker.list(),
               first_position());
  }
  try {
    for (uint32_t i = 1; i < workers; ++i) {
      seats_[i].thread = start_thread("tilewire-task", [this, &seat = seats_[i]] { serve(seat); });
    }
  } catch (const std::exception&) {
    dismiss();
    throw;
  }
}

bool Threads::work_until(const Goal& goal, int64_t timeout_ns, Wait& wait) {
  Caller caller(comm(), board(), timeout_ns, &wait);
  attend(goal, caller);
  return !caller.gave_up();
}

// Needs no deadline: only running functions and copies are left, and they cannot be taken back.
void Threads::disband() {
  Caller caller(comm(), board(), Deadline::kNever, nullptr);
  attend({}, caller);
  dismiss();
}

void Threads::dismiss() {
  board().dismiss();
  for (Seat& seat : seats_) {
    if (seat.thread.joinable()) seat.thread.join();
  }
}

void Threads::attend(const Goal& goal, Caller& caller) {
  Shift shift(board());
  Seat& seat = seats_.front();
  struct Sitting {
    ~Sitting() {
      if (idler.works) board.leave_seat();
    }
    Board& board;
    Idler idler;
  } sitting{board(), {.goal = &goal, .works = false}};
  Idler& idler = sitting.idler;

  const auto wants = [&](const Graph& graph, bool /*shared*/) {
    return !caller.gave_up() && !goal.met(graph);
  };
  for (;;) {
    idler.works = idler.works || board().take_seat();
    if (idler.works) {
      seat.stride = seat.until_look = 1;
      while (run_one(seat, shift, wants)) {
        if (caller.punctual() || --seat.until_look == 0)
          caller.look(look(seat), Caller::After::kWork);
      }
      // What it has just deferred on often holds already.
      if (seat.worker.any_deferred() && try_poll(now_ns(), 0, kNewest)) continue;
    }
    if (caller.gave_up() || board().met(goal)) return;
    rest(idler, ranks_bell_, &caller);
  }
}

void Threads::serve(Seat& seat) {
  Shift shift(board());
  Idler idler;
  Thrift thrift;
  int64_t since = 0;  // 0 unless the last visit was shared
  const auto wants = [&](const Graph& /*graph*/, bool shared) {
    since = shared ? now_ns() : 0;
    return !shared || !thrift.in_debt();
  };
  while (!board().dismissed()) {
    if (run_one(seat, shift, wants)) {
      if (--seat.until_look == 0) look(seat);
    } else if (thrift.in_debt()) {
      thrift.stand_back();
      continue;
    } else {
      rest(idler, seat.bell, nullptr);
      seat.stride = seat.until_look = 1;
    }
    if (since != 0) thrift.visited(now_ns() - since);
  }
}

// False if it ran none. The worker then holds nothing that the Board does not know of.
template <class Wants>
bool Threads::run_one(Seat& seat, Shift& shift, Wants wants) {
  Core core;
  for (;;) {
    if (Task* task = seat.worker.take(core, wants)) {
      seat.worker.run(core, shift, *task);
      return true;
    }
    if (!seat.worker.stuck()) return false;
    if (!try_poll(now_ns(), 1, 0)) sched_yield();
  }
}

// Between tasks. Returns the time.
int64_t Threads::look(Seat& seat) {
  const int64_t now = now_ns();
  const bool brisk = now - std::exchange(seat.looked_ns, now) < kLookNs;
  seat.stride = seat.until_look = brisk ? std::min(2 * seat.stride, kLongestStride) : 1;
  if (seat.worker.any_deferred() && now - seat.polled_ns >= kPollNs) {
    try_poll(now, (now - std::exchange(seat.polled_ns, now)) / kPollShareNs, kNewest);
  }
  return now;
}

// Whether any condition came or ended. If another thread is polling, that will do.
bool Threads::try_poll(int64_t now, size_t count, size_t newest) {
  const std::unique_lock lock(watch_lock_, std::try_to_lock);
  Core core;
  return lock && watch_.step(core, now, count, newest) == Step::kAdvanced;
}

// Returns when there may be something to do.
void Threads::rest(Idler& idler, Bell& own_bell, Caller* caller) {
  if (!board().park(idler)) return;
  cpu::Waiting waiting = waiting_;
  if (caller == nullptr && !idler.watches) waiting.yield_ns = std::min(waiting.yield_ns, kLingerNs);
  // A listener costs each of the rank's signals a system call, so only those who need to, listen.
  Nap nap(board(), idler, idler.watches ? ranks_bell_ : own_bell, waiting);
  const int64_t since = now_ns();
  // Relaxed: see Board::rouse.
  for (int64_t now = since; !idler.roused.load(std::memory_order_relaxed);) {
    int64_t alarm = caller != nullptr ? caller->alarm_ns(now) : now + kHourNs;
    if (idler.watches) {
      const std::optional<int64_t> next_poll = keep_watch(now, now - since, nap.sleepy());
      if (!next_poll) return;
      alarm = std::min(alarm, *next_poll);
    }
    const bool sleeps = nap.sleepy();
    nap.pass(now - since, alarm - now);
    now = now_ns();
    if (caller == nullptr) continue;
    caller->look(now, sleeps ? Caller::After::kSleep : Caller::After::kSpin);
    if (caller->gave_up()) return;
  }
}

// Returns when to poll again if no bell rings, or nothing if there is news.
std::optional<int64_t> Threads::keep_watch(int64_t now, int64_t waited_ns, bool sleepy) {
  const std::unique_lock lock(watch_lock_, std::try_to_lock);
  if (!lock) return now;
  Core core;
  const size_t count = sleepy ? Watch<Core>::kAll : kSlice;
  if (watch_.step(core, now, count, kNewest) == Step::kAdvanced) return {};
  if (watch_.waiting().empty()) return {};
  if (!sleepy || watch_.all_ring()) return watch_.next_deadline_ns();
  return std::min(watch_.next_deadline_ns(),
                  now + std::clamp(waited_ns / 8, kShortestNapNs, kLongestNapNs));
}

}  // namespace tilewire::scheduler
