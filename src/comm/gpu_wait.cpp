#include "comm/gpu_wait.hpp"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <thread>

namespace tilewire {

bool poll_gpu(Communicator& comm, Wait& wait, int64_t timeout_ns,
              const std::function<bool()>& ready) {
  constexpr int64_t kLongestNapNs = kNsPerMs;
  constexpr int64_t kNapsPerWait = 16;  // Naps make a wait at most a 16th longer.
  const int64_t began = now_ns();
  for (int64_t asked = began;;) {
    // Reasons to give up are read before the poll, so what came in time is never missed.
    const int64_t now = now_ns();
    if (now - asked >= kLongestSleepNs) {
      asked = now;
      wait.woke();
    }
    const bool stopped = wait.stopped(true);
    if (wait.interrupted()) throw wait.give_up();
    try {
      if (ready()) return true;
    } catch (const Failure& failure) {
      throw comm.health().fail(failure);
    }
    if (stopped) throw wait.give_up();
    if (now - began >= timeout_ns) return false;
    if (now - began < kLongestNapNs) {
      sched_yield();
    } else {
      std::this_thread::sleep_for(
          std::chrono::nanoseconds(std::min((now - began) / kNapsPerWait, kLongestNapNs)));
    }
  }
}

void await_mark(Communicator& comm) {
  // Only the kernel knows which departures matter. It has a deadline too, but may never start.
  Wait wait(comm, [](int /*peer*/, Health::Exit /*exit*/) { return false; });
  const Patience patience{2 * comm.heritage().patience.timeout_ns};
  if (poll_gpu(comm, wait, patience.timeout_ns + kLongestSleepNs,
               [&] { return comm.gpu()->reached_mark(); })) {
    return;
  }
  throw comm.health().fail(
      {TW_TIMEOUT, fmt::format("rank {} timed out ({:g} s) waiting for its GPU's stream",
                               comm.rank(), patience.seconds())});
}

}  // namespace tilewire
