#pragma once

#include <algorithm>
#include <cstdint>

#include "base/patience.hpp"
#include "tilewire/kernels/control.hpp"
#include "tilewire/kernels/link.hpp"

namespace tilewire::shm {

// Whether half or more of this host's other ranks have caches far from this rank's: on another die
// or socket. It is measured, and again now and then, because a hypervisor hides the topology and
// moves cores while a job runs.
class Distance {
 public:
  [[nodiscard]] bool far() const { return votes_ > kMostVotes / 2; }

  // Collective: all ranks count the same calls. On some of them, each rank writes a line for each
  // peer, passes `barrier`, and times its read of the lines written for it. The barrier is one of
  // its own, because the rows of a batch would push the lines out of the cache.
  template <class Link, class Barrier>
  void count_call(const Link& link, Barrier barrier) {
    ++calls_;
    if (link.size() == 1 || (calls_ > kMostVotes && calls_ % kCallsPerSample != 0)) return;
    for (uint32_t peer = 0; peer < link.size(); ++peer) {
      // Relaxed, here and in time_read: only the time matters, not the value.
      __atomic_store_n(probe(link, link.rank(), peer), calls_, __ATOMIC_RELAXED);
    }
    barrier();

    uint32_t peers = 0;
    uint32_t far_peers = 0;
    for (uint32_t peer = 0; peer < link.size(); ++peer) {
      if (peer == link.rank() || !link.maps(peer)) continue;
      ++peers;
      // The second read hits, and so measures the clock.
      const int64_t miss_ns = time_read(probe(link, peer, link.rank()));
      if (miss_ns - time_read(probe(link, peer, link.rank())) > kFarNs) ++far_peers;
    }
    votes_ = std::clamp(votes_ + (peers != 0 && 2 * far_peers >= peers ? 1 : -1), 0, kMostVotes);
  }

 private:
  // A line takes 20 to 50 ns through a shared cache, and over 100 ns between dies.
  static constexpr int64_t kFarNs = 75;
  static constexpr int kMostVotes = 5;
  static constexpr uint64_t kCallsPerSample = 16;

  static uint64_t* probe(const kernels::DirectLink& link, uint32_t writer, uint32_t reader) {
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
