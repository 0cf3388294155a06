// The clock, and what ends a wait.
#pragma once

#include <chrono>
#include <cstdint>

namespace tilewire {

inline int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline constexpr int64_t kNsPerMs = 1'000'000;

// A signal may go to another thread, so a sleeper also asks this often whether to stop.
inline constexpr int64_t kLongestSleepNs = 50 * kNsPerMs;

// About 30 years: longer timeouts are cut to this, so that no sum of times overflows.
inline constexpr int64_t kLongestTimeoutMs = 1'000'000'000'000;

// Set on a thread that runs calls while the program computes. It leaves interrupts, and the core,
// to the program's own threads.
inline thread_local bool works_in_background = false;

struct Patience {
  int64_t timeout_ns = 0;
  int (*interrupt_callback)(void*) = nullptr;
  void* interrupt_context = nullptr;

  [[nodiscard]] bool interrupted() const {
    return interrupt_callback != nullptr && !works_in_background &&
           interrupt_callback(interrupt_context) != 0;
  }
  [[nodiscard]] double seconds() const { return static_cast<double>(timeout_ns) * 1e-9; }
};

}  // namespace tilewire
