// How the ranks of a host share its cores.
#pragma once

#include <cstdint>
#include <span>

#include "base/machine.hpp"
#include "base/patience.hpp"

namespace tilewire::cpu {

// What one rank may use, as it tells the others.
struct Allowance {
  machine::CoreSet cores;
  double quota = 0;      // in cores; 0 is none
  uint32_t threads = 0;  // asked for; 0 leaves it to the rank's share
  Digest machine{};      // Only ranks with equal ones share cores.
};

// How far into a wait a thread spins, and then offers its core to others, before it sleeps.
struct Waiting {
  int64_t spin_ns = 0;
  int64_t yield_ns = 0;
};

struct Budget {
  uint32_t threads = 1;
  uint32_t most_threads = 1;  // of any rank
  double cores = 1;           // this rank's share: under 1 if ranks outnumber their cores

  bool throttled = false;  // A quota, not affinity, sets that share.

  [[nodiscard]] bool oversubscribed() const { return cores < 1; }

  [[nodiscard]] Waiting waiting() const {
    constexpr int64_t kWakeNs = 50'000;  // about what a sleep and a wake-up cost
    // A thread that yields to a busy one waits out its time slice, but one that is woken does not.
    if (works_in_background) return {0, kWakeNs};
    // After 200 times that, waking adds little. But yielding uses up a quota as work does.
    return {oversubscribed() ? 0 : kWakeNs,
            oversubscribed() && throttled ? kWakeNs : 200 * kWakeNs};
  }

  static Budget of(std::span<const Allowance> ranks, size_t rank);
};

}  // namespace tilewire::cpu
