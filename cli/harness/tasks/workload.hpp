// The graphs that schedulers are timed on. Each task does one addition, whose result is right only
// if it ran once, and after its inputs.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

namespace tilewire::harness::tasks {

enum class Pattern : uint8_t {
  kChain,     // Each follows the one before, and all update one cell.
  kFanOut,    // All follow the first.
  kStencil,   // Rows of kWidth, where each follows its three neighbours in the row above.
  kDeferred,  // Pairs. The first of each returns, but ends only when the next such has started.
};

inline constexpr std::array kPatterns = {Pattern::kChain, Pattern::kFanOut, Pattern::kStencil,
                                         Pattern::kDeferred};

inline const char* name_of(Pattern pattern) {
  return std::array{"chain", "fan-out", "stencil", "deferred"}.at(static_cast<size_t>(pattern));
}

// Tasks `first` to `last`, or none.
struct Inputs {
  int64_t first = 0;
  int64_t last = -1;
};

class Workload {
 public:
  static constexpr int64_t kWidth = 64;
  // Every kWave-th pair waits for no other, so a runtime that must block somewhere can do it there.
  static constexpr uint64_t kWave = 32;

  Workload(Pattern pattern, int64_t tasks, int64_t work_ns)
      : pattern_(pattern), work_ns_(work_ns), cells_(tasks) {}

  [[nodiscard]] Pattern pattern() const { return pattern_; }
  [[nodiscard]] int64_t tasks() const { return std::ssize(cells_); }

  [[nodiscard]] Inputs inputs(int64_t task) const {
    switch (pattern_) {
      case Pattern::kChain:
        return task == 0 ? Inputs{} : Inputs{task - 1, task - 1};
      case Pattern::kFanOut:
        return task == 0 ? Inputs{} : Inputs{0, 0};
      case Pattern::kStencil:
        if (task < kWidth) return {};
        return {task - kWidth - (task % kWidth == 0 ? 0 : 1),
                task - kWidth + (task % kWidth == kWidth - 1 ? 0 : 1)};
      case Pattern::kDeferred:
        return defers(task) ? Inputs{} : Inputs{task - 1, task - 1};
    }
    return {};
  }
  // What a task writes.
  [[nodiscard]] uint64_t* cell(int64_t task) {
    return &cells_[pattern_ == Pattern::kChain ? 0 : task];
  }

  // For a task that does not defer.
  void run(int64_t task) {
    work();
    if (pattern_ == Pattern::kChain) {
      cells_[0] = (cells_[0] * 3) + task;
    } else if (pattern_ == Pattern::kDeferred) {
      // Relaxed: the scheduler under test must order it.
      cells_[task] += cells_[task - 1] - 1 < counter().load(std::memory_order_relaxed) ? 1 : 2;
    } else {
      const Inputs from = inputs(task);
      uint64_t sum = seed_;
      for (int64_t input = from.first; input <= from.last; ++input) sum += cells_[input];
      cells_[task] += sum;
    }
  }

  [[nodiscard]] bool defers(int64_t task) const {
    return pattern_ == Pattern::kDeferred && task % 2 == 0;
  }
  // For a task that does. It is the `number`-th to start, and must not end before `awaited` have.
  struct Start {
    uint64_t number;
    uint64_t awaited;
  };
  Start start(int64_t task) {
    work();
    // Release: pairs with the acquire of whoever polls started().
    const uint64_t number = counter().fetch_add(1, std::memory_order_release) + 1;
    const bool last = number % kWave == 0 || number == deferring();
    return {number, cells_[task] = number + (last ? 0 : 1)};
  }
  [[nodiscard]] const uint64_t* started() const { return &started_; }
  [[nodiscard]] uint64_t deferring() const { return (cells_.size() + 1) / 2; }

  // Before a round.
  void reset(uint64_t seed) {
    std::ranges::fill(cells_, 0);
    cells_[0] = pattern_ == Pattern::kChain ? seed : 0;
    seed_ = seed;
    started_ = 0;
  }

  // After it: compares with the same tasks, run in order on this thread.
  [[nodiscard]] bool is_right() const {
    if (pattern_ == Pattern::kDeferred) {
      for (int64_t task = 1; task < tasks(); task += 2) {
        if (cells_[task] != 1) return false;
      }
      return started_ == deferring();
    }
    Workload serial(pattern_, tasks(), 0);
    serial.reset(seed_);
    for (int64_t task = 0; task < tasks(); ++task) serial.run(task);
    return serial.cells_ == cells_;
  }

 private:
  std::atomic_ref<uint64_t> counter() { return std::atomic_ref(started_); }

  void work() const {
    if (work_ns_ == 0) return;
    const auto until = std::chrono::steady_clock::now() + std::chrono::nanoseconds(work_ns_);
    while (std::chrono::steady_clock::now() < until) {
    }
  }

  Pattern pattern_;
  int64_t work_ns_;
  uint64_t seed_ = 0;
  std::vector<uint64_t> cells_;
  alignas(128) uint64_t started_ = 0;
};

}  // namespace tilewire::harness::tasks
