// Tasks, what each waits for, and how failures spread. It knows nothing of threads or time.
#pragma once

#include <cstdint>
#include <deque>
#include <exception>
#include <optional>
#include <utility>
#include <vector>

#include "scheduler/buffers.hpp"
#include "scheduler/pool.hpp"
#include "scheduler/task.hpp"

namespace tilewire::scheduler {

class Graph {
 public:
  Graph();

  [[nodiscard]] tw_task handle(const Task& task) const { return {task.number, task.slot, tag_}; }
  // Rejects a handle that this graph did not give out.
  [[nodiscard]] TaskRef find(tw_task handle) const;

  [[nodiscard]] uint64_t live() const { return submitted_ - ended_; }
  [[nodiscard]] uint64_t ended() const { return ended_; }
  [[nodiscard]] bool has_ready() const { return first_ready_ != nullptr; }

  tw_task add(const tw_task_spec& spec, int64_t timeout_ns);

  // The task that has been ready longest. One with a fault is only to be released.
  Task& take() {
    Task& task = *std::exchange(first_ready_, first_ready_->next);
    if (first_ready_ != nullptr) __builtin_prefetch(&first_ready_->function);
    if (halt_ && !task.ran) cancel(task, *halt_);
    return task;
  }

  // For a task that was taken, and has nothing left to wait for or to release.
  void end(Task& task) {
    const Fault* fault = task.fault();
    if (Edge* const newest = task.edges) {
      for (const Edge* edge = newest->next;; edge = edge->next) {
        Task& dependant = *edge->dependant;
        if (fault != nullptr) cancel(dependant, *fault);
        if (--dependant.pending == 0) make_ready(dependant);
        if (edge == newest) break;
      }
      edges_.give(*newest->next, *newest);
    }
    ++ended_;
    if (fault == nullptr) {
      vacate(task);
    } else {
      task.ended = true;
      task.next = std::exchange(failed_, &task);
    }
  }

  // One of a task's conditions has ended. True if that was its last.
  bool resolve(Task& task) {
    if (--task.pending != 0) return false;
    if (task.release == nullptr) {
      end(task);
    } else {
      make_ready(task);
    }
    return true;
  }

  // Fails a task with what `describe()` returns, unless it has failed already.
  template <class Describe>
  void fail(Task& task, Describe describe) noexcept {
    if (task.fault() != nullptr) return;
    try {
      cancel(task, faults_.emplace_back(describe(), handle(task)));
    } catch (const std::exception&) {
      cancel(task, no_memory_);
    }
  }
  void cancel(Task& task, const Fault& fault) {
    if (task.fault() != nullptr) return;
    task.set_fault(&fault);
    if (first_fault_ == nullptr) first_fault_ = &fault;
  }

  // From now on no function starts, and no task is added.
  void halt(const Failure& cause) { halt_ = Fault{cause}.apart(); }
  [[nodiscard]] const std::optional<Fault>& halted() const { return halt_; }

  // Why a task that has ended failed, if it did.
  [[nodiscard]] std::optional<Fault> fault_of(tw_task handle) const;
  // With no task live: the first fault since the last call. Frees the failed tasks.
  std::optional<Fault> report();

 private:
  void make_ready(Task& task) {
    task.next = nullptr;
    (first_ready_ == nullptr ? first_ready_ : last_ready_->next) = &task;
    last_ready_ = &task;
  }
  void vacate(Task& task) {
    task.number = 0;
    tasks_.give(task, task);
  }

  void link(Task& task, const tw_task_spec& spec);
  void follow(Task& task, Task& input);
  [[nodiscard]] bool was_reported(uint64_t number) const;

  Task* first_ready_ = nullptr;
  Task* last_ready_ = nullptr;
  uint64_t submitted_ = 0;
  uint64_t ended_ = 0;
  Pool<Task> tasks_;
  Pool<Edge> edges_;
  Buffers buffers_;

  std::optional<Fault> halt_;
  std::deque<Fault> faults_;
  const Fault* first_fault_ = nullptr;
  Task* failed_ = nullptr;
  // All that is kept of failures once they are reported: runs of numbers, first and last, in order.
  std::vector<std::pair<uint64_t, uint64_t>> reported_;
  const Fault no_memory_{{TW_OUT_OF_MEMORY, "a task was lost: the process is out of memory"}};

  // Workers read it without the lock, so it lies apart from what they write.
  alignas(128) const uint32_t tag_;
};

}  // namespace tilewire::scheduler
