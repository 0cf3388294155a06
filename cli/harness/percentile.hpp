#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace tilewire::harness {

// By nearest rank.
inline double percentile(std::vector<double> values, size_t percent) {
  std::ranges::sort(values);
  return values[((values.size() * percent) - 1) / 100];
}

}  // namespace tilewire::harness
