// A node of the graph.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

#include "base/error.hpp"
#include "tilewire/types.h"

namespace tilewire::scheduler {

struct Task;

struct Edge {
  Task* dependant = nullptr;
  Edge* next = nullptr;
};

// Shared by the task that failed and all that it cancels.
struct Fault {
  // For another thread. A plain copy shares its text, by a count that ThreadSanitizer cannot see.
  [[nodiscard]] Fault apart() const {
    return {{failure.status(), failure.what(), failure.origin()}, culprit};
  }

  Failure failure;
  tw_task culprit{};  // no task, if the whole graph was halted
};

// Its memory is reused and never freed, so `number` says whether it is still the task meant.
struct Task {
  // Relaxed: whoever acts on a fault holds the graph's lock, and to others it is a hint.
  [[nodiscard]] const Fault* fault() const { return cause.load(std::memory_order_relaxed); }
  void set_fault(const Fault* fault) { cause.store(fault, std::memory_order_relaxed); }

  // "task 7", or "task 7 (name)".
  [[nodiscard]] std::string title() const {
    return name == nullptr ? fmt::format("task {}", number)
                           : fmt::format("task {} ({})", number, name);
  }

  uint64_t number = 0;    // 0 if vacant
  Task* next = nullptr;   // among the ready, the vacant or the failed
  Edge* edges = nullptr;  // The newest of a circle, so its `next` is the oldest.
  std::atomic<const Fault*> cause{nullptr};
  uint32_t pending = 0;  // its inputs, and once it has run, its conditions
  uint32_t slot = 0;
  bool manual = false;
  bool ran = false;    // Only its release is left.
  bool ended = false;  // It failed, and is kept to cancel later dependants.

  const char* (*function)(void*, tw_task) = nullptr;
  void* context = nullptr;
  void (*release)(void*) = nullptr;
  const char* name = nullptr;
  int64_t timeout_ns = 0;
  uint64_t completed = 0;  // The counter that a manual task defers on.
};

// Outlives its task safely.
struct TaskRef {
  // Null once it has ended well, or its failure has been reported.
  [[nodiscard]] Task* get() const {
    return task != nullptr && task->number == number ? task : nullptr;
  }

  Task* task = nullptr;
  uint64_t number = 0;
};

}  // namespace tilewire::scheduler
