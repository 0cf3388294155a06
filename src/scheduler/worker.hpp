// Runs ready tasks, and posts the conditions that they defer on.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "scheduler/board.hpp"
#include "scheduler/kinds.hpp"
#include "tilewire/kernels/conditions.hpp"

namespace tilewire::scheduler {

// Marks the calling thread as at work for a scheduler, whose tasks it must then not wait for.
class Shift {
 public:
  explicit Shift(const Board& board);
  Shift(const Shift&) = delete;
  Shift& operator=(const Shift&) = delete;
  ~Shift();

  static bool any();
  static bool works_for(const Board& board);

 private:
  friend class Worker;

  const Board& board_;
  Shift* outer_;
  class Worker* running_ = nullptr;  // while it is in a task's function
};

class Worker {
 public:
  // `start` is the first position of its list.
  Worker(Board& board, const Kinds& kinds, uint64_t start);

  // The one in whose task's function the calling thread is. Rejects the call if there is none.
  static Worker& current();

  [[nodiscard]] kernels::ConditionList* list() const { return list_.get(); }

  // Adds `make(kinds)` to the running task. Room comes first, since only a retire can undo that.
  template <class Make>
  void defer(Make make) {
    if (unposted_.size() == unposted_.capacity()) unposted_.reserve((2 * unposted_.size()) + 1);
    unposted_.push_back(make(kinds_));
  }

  // Books the last task, and gives the next if `wants` it (see Board::next). Null if there is none,
  // or the worker is stuck.
  template <class Core, class Wants>
  Task* take(Core& core, Wants wants) {
    return stuck() && !post(core) ? nullptr : board_.next(visit_, wants);
  }

  // For the task taken. It waits for nothing, unless the task's function does.
  template <class Core>
  void run(Core& core, Shift& shift, Task& task) {
    if (!task.ran && task.fault() == nullptr) call(task, shift);
    if (unposted_.empty()) {
      if (task.release != nullptr) task.release(task.context);
      visit_.ended = &task;
    } else {
      hand_over(task);
      post(core);
    }
  }

  // Its list is full, and only the poller can let it go on.
  [[nodiscard]] bool stuck() const { return !unposted_.empty(); }
  [[nodiscard]] bool any_deferred() const { return visit_.any_deferred || visit_.deferred; }

 private:
  void call(Task& task, Shift& shift) {
    if (task.function != nullptr) {
      shift.running_ = this;
      const char* failure = task.function(task.context, board_.handle(task));
      shift.running_ = nullptr;
      if (failure != nullptr) board_.fail_for(task, failure);
    }
    if (task.manual) await_completion(task);
  }
  void await_completion(Task& task);
  void hand_over(Task& task);

  template <class Core>
  bool post(Core& core) {
    for (; posted_ < unposted_.size(); ++posted_) {
      if (!writer_.post(core, unposted_[posted_])) return false;
    }
    unposted_.clear();
    posted_ = 0;
    return true;
  }

  Board& board_;
  const Kinds& kinds_;
  Board::Visit visit_;
  std::unique_ptr<kernels::ConditionList> list_;
  kernels::ConditionWriter writer_;
  // A function cannot wait for room in the list, so its conditions gather here until it returns.
  std::vector<kernels::Condition> unposted_;
  size_t posted_ = 0;
};

}  // namespace tilewire::scheduler
