#pragma once

#include <hwy/cache_control.h>
#include <sched.h>

#include <atomic>

namespace tilewire {

// For sections of a few nanoseconds, where a mutex's second atomic operation would show.
class SpinLock {
 public:
  void lock() {
    // Acquire, here and below: pairs with the release in unlock.
    if (held_.exchange(true, std::memory_order_acquire)) contend();
  }
  [[nodiscard]] bool try_lock() {
    // Relaxed: it only keeps a waiter from taking the line away from the holder.
    return !held_.load(std::memory_order_relaxed) &&
           !held_.exchange(true, std::memory_order_acquire);
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  [[gnu::noinline]] void contend() {
    constexpr int kSpins = 64;  // After that, the holder has probably lost its core.
    for (int spins = 0; !try_lock();) {
      if (spins < kSpins) {
        ++spins;
        hwy::Pause();
      } else {
        sched_yield();
      }
    }
  }

  std::atomic<bool> held_{false};
};

}  // namespace tilewire
