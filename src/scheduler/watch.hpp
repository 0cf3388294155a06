// The host's side of the poller: its memory, and what the end of a condition means for its task.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "comm/communicator.hpp"
#include "scheduler/board.hpp"
#include "scheduler/kinds.hpp"
#include "tilewire/kernels/poller.hpp"

namespace tilewire::scheduler {

// The poller's Owner. It gathers endings, so that the graph is locked once for many.
class Ledger {
 public:
  Ledger(Communicator& comm, Board& board, const Kinds& kinds)
      : comm_(comm), board_(board), kinds_(kinds) {}

  // A copy is never abandoned: its task must not end while an engine still writes its buffers.
  [[nodiscard]] bool abandons(const kernels::Condition& condition) const {
    if (!board_.troubled() || condition.kind == Kinds::kCopy) return false;
    return board_.halted() || static_cast<const Task*>(condition.task)->fault() != nullptr;
  }
  void ended(const kernels::Condition& condition, kernels::Verdict verdict, uint64_t seen) {
    Task& task = *static_cast<Task*>(condition.task);
    if (verdict != kernels::Verdict::kHeld) fail(task, condition, verdict, seen);
    if (count_ == tasks_.size()) flush();
    tasks_[count_++] = &task;
  }

  // False if nothing has ended since the last time.
  bool flush() {
    if (count_ == 0) return false;
    board_.resolve(std::span(tasks_).first(std::exchange(count_, 0)));
    return true;
  }

 private:
  void fail(Task& task, const kernels::Condition& condition, kernels::Verdict verdict,
            uint64_t seen) {
    if (verdict == kernels::Verdict::kAbandoned) {
      board_.abandon(task);
      return;
    }
    board_.fail(task, [&] {
      const std::string what = fmt::format("{} at {}: expected {}, saw {}", kinds_.name(condition),
                                           condition.address, condition.expected, seen);
      if (verdict == kernels::Verdict::kFailed) {
        return Failure(TW_TASK_FAILED, fmt::format("{} failed on {}", task.title(), what));
      }
      const sim::World* world = comm_.heritage().world.get();
      return Failure(
          TW_TIMEOUT,
          fmt::format("{} on rank {} timed out ({:g} s) on {}{}", task.title(), comm_.rank(),
                      Patience{condition.timeout_ns}.seconds(), what,
                      world ? world->deadlock_since(world->now_ns() - condition.timeout_ns) : ""));
    });
  }

  Communicator& comm_;
  Board& board_;
  const Kinds& kinds_;
  std::array<Task*, 64> tasks_{};
  size_t count_ = 0;
};

// For one thread at a time.
template <class Core>
class Watch {
 public:
  using Waiting = typename kernels::Poller<Core>::Waiting;
  static constexpr size_t kAll = SIZE_MAX;

  Watch(Communicator& comm, Board& board, const Kinds& kinds)
      : health_(comm.health()), ledger_(comm, board, kinds), rows_(kinds.table<Core>()) {
    grow();
  }

  void add(kernels::ConditionList* list, uint64_t start) { lists_.emplace_back(list, start); }

  // Polls `count` of the waiting conditions in turn, the `newest`, and all that are still in the
  // lists. Advanced if any came or ended.
  kernels::Step step(Core& core, int64_t now_ns, size_t count, size_t newest = 0) {
    poller_.poll_newest(core, newest, now_ns, ledger_);
    poller_.poll(core, count, now_ns, ledger_);
    bool advanced = false;
    for (kernels::ConditionReader& list : lists_) {
      if (poller_.full()) grow();
      advanced |= poller_.collect(core, list, now_ns, ledger_) == kernels::Step::kAdvanced;
    }
    if (health_.peers_left() && (count == kAll || now_ns - looked_ns_ >= kNsPerMs)) {
      look_for_loss(core, looked_ns_ = now_ns);
    }
    advanced |= ledger_.flush();
    return advanced ? kernels::Step::kAdvanced : kernels::Step::kBlocked;
  }

  [[nodiscard]] std::span<const Waiting> waiting() const { return {table_.data(), poller_.size()}; }
  [[nodiscard]] int64_t next_deadline_ns() const { return poller_.next_deadline_ns(); }
  [[nodiscard]] bool all_ring() const {
    return std::ranges::all_of(waiting(), Kinds::rings, &Waiting::condition);
  }

 private:
  void grow() {
    try {
      table_.resize(std::max<size_t>(2 * table_.size(), kernels::ConditionList::kDepth));
    } catch (const std::bad_alloc&) {
      if (table_.empty()) throw;  // Otherwise the lists wait for room, which deadlines ensure.
    }
    poller_.use(table_.data(), table_.size());
  }

  // A peer that died or gave up dooms every wait, and one that closed, those for its signals.
  [[nodiscard]] std::optional<Failure> blame() const {
    if (poller_.size() == 0 || health_.broken()) return {};
    return health_.blame([this](int peer, Health::Exit exit) {
      const auto awaits = [peer](const Waiting& other) { return other.condition.peer == peer; };
      return exit != Health::Exit::kClosed || std::ranges::any_of(waiting(), awaits);
    });
  }

  void look_for_loss(Core& core, int64_t now_ns) {
    const std::optional<Failure> suspect = blame();
    if (!suspect) return;
    poller_.poll(core, kAll, now_ns, ledger_);  // It may have signalled just before it left.
    const std::optional<Failure> loss = blame();
    if (!loss || loss->origin() != suspect->origin()) return;
    health_.fail_for_peer(*loss);
    poller_.poll(core, kAll, now_ns, ledger_);
  }

  Health& health_;
  Ledger ledger_;
  std::vector<kernels::Kind<Core>> rows_;
  kernels::Poller<Core> poller_{rows_.data()};
  std::vector<Waiting> table_;
  std::vector<kernels::ConditionReader> lists_;
  int64_t looked_ns_ = 0;  // for a lost peer
};

}  // namespace tilewire::scheduler
