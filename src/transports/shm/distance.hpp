#pragma once

#include <algorithm>
#include <cstdint>

#include "base/patience.hpp"
#include "tilewire/kernels/control.hpp"
#include "transports/shm/link.hpp"

namespace tilewire::shm {

// Whether some peer's cache is far from this rank's: on another die or socket. It is measured, and
// again now and then, because a hypervisor hides the topology and moves cores while a job runs.
//
// All ranks bracket the same collective calls with before() and, if the call succeeds, after().
// Around some of them, each rank writes a line for each peer, and then times its read of the lines
// written for it.
class Distance {
 public:
  [[nodiscard]] bool far() const { return votes_ > kMostVotes / 2; }

  void before(const Link& link) const {
    if (!sampling()) return;
    for (uint32_t peer = 0; peer < link.size(); ++peer) {
      // Relaxed, here and below: only the time matters, not the value.
      __atomic_store_n(probe(link, link.rank(), peer), calls_, __ATOMIC_RELAXED);
    }
  }

  void after(const Link& link) {
    const bool sampled = sampling();
    ++calls_;
    if (!sampled) return;
    int64_t slowest_ns = 0;
    for (uint32_t peer = 0; peer < link.size(); ++peer) {
      if (peer == link.rank()) continue;
      // The second read hits, and so measures the clock.
      const int64_t miss_ns = time_read(probe(link, peer, link.rank()));
      slowest_ns = std::max(slowest_ns, miss_ns - time_read(probe(link, peer, link.rank())));
    }
    votes_ = std::clamp(votes_ + (slowest_ns > kFarNs ? 1 : -1), 0, kMostVotes);
  }

 private:
  // A line takes 20 to 50 ns through a shared cache, and over 100 ns between dies.
  static constexpr int64_t kFarNs = 75;
  static constexpr int kMostVotes = 5;
  static constexpr uint64_t kCallsPerSample = 16;

  [[nodiscard]] bool sampling() const {
    return calls_ < kCallsPerSample || calls_ % kCallsPerSample == 0;
  }

  static uint64_t* probe(const Link& link, uint32_t writer, uint32_t reader) {
    return link.direct<uint64_t>(writer, kernels::control::probe(link.size(), reader));
  }

  static int64_t time_read(const uint64_t* word) {
    const int64_t start = now_ns();
    static_cast<void>(
        __atomic_load_n(static_cast<const volatile uint64_t*>(word), __ATOMIC_RELAXED));
    return now_ns() - start;
  }

  uint64_t calls_ = 0;
  int votes_ = kMostVotes / 2;
};

}  // namespace tilewire::shm
