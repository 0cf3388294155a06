// How the ranks of a host share its cores.
#pragma once

#include <cstdint>
#include <span>

#include "base/machine.hpp"

namespace tilewire::cpu {

// What one rank may use, as it tells the others.
struct Allowance {
  machine::CoreSet cores;
  double quota = 0;      // in cores; 0 is none
  uint32_t threads = 0;  // asked for; 0 leaves it to the rank's share
};

struct Budget {
  uint32_t threads = 1;
  uint32_t most_threads = 1;  // of any rank
  double cores = 1;           // this rank's share: under 1 if ranks outnumber their cores

  [[nodiscard]] bool oversubscribed() const { return cores < 1; }

  static Budget of(std::span<const Allowance> ranks, size_t rank);
};

}  // namespace tilewire::cpu
