// How a waiting thread sleeps and is woken, also across processes.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <ctime>

namespace tilewire {

// An event count. A sleeper calls listen(), checks its condition once more, and then sleep()s. A
// waker changes the condition, calls fence(), and then ring()s. Zeroed memory is a valid Bell.
class Bell {
 public:
  // Orders a waker's store before its load of `listeners_`. Pairs with the fence in listen():
  // either the waker sees the listener, or the listener sees the new condition.
  static void fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }

  void ring() {
    // Relaxed: fence() orders it.
    if (listeners_.load(std::memory_order_relaxed) == 0) return;
    // Release: pairs with the acquire in ticket(), so a listener that misses the wake-up because it
    // took its ticket later sees the condition instead.
    rings_.fetch_add(1, std::memory_order_release);
    syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Returns the ticket for sleep().
  [[nodiscard]] uint32_t listen() {
    listeners_.fetch_add(1, std::memory_order_relaxed);  // The fence orders it.
    fence();
    return ticket();
  }

  // Relaxed: a waker that still sees the listener only rings for nothing.
  void stop_listening() { listeners_.fetch_sub(1, std::memory_order_relaxed); }

  // Returns, with the next ticket, once rung since `last_ticket`, on a signal, or after the
  // timeout.
  [[nodiscard]] uint32_t sleep(uint32_t last_ticket, int64_t timeout_ns) {
    constexpr int64_t kNsPerSecond = 1'000'000'000;
    const timespec timeout{timeout_ns / kNsPerSecond, timeout_ns % kNsPerSecond};
    syscall(SYS_futex, &rings_, FUTEX_WAIT, last_ticket, &timeout, nullptr, 0);
    return ticket();
  }

 private:
  // Acquire: pairs with the release in ring().
  [[nodiscard]] uint32_t ticket() const { return rings_.load(std::memory_order_acquire); }

  std::atomic<uint32_t> rings_{0};
  std::atomic<uint32_t> listeners_{0};
};

}  // namespace tilewire
