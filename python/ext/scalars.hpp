// Numbers out of Python objects, with refusals that name the argument.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include "errors.hpp"

namespace tilewire::python {

// Anything with __index__, from `low` to `high`.
int64_t integer_in(nb::handle value, const char* name, int64_t low, int64_t high);

// Anything with __index__ that fits `T`. The library checks what the value means.
template <class T>
T to_integer(nb::handle value, const char* name) {
  constexpr uint64_t kHigh =
      std::min<uint64_t>(std::numeric_limits<T>::max(), std::numeric_limits<int64_t>::max());
  return static_cast<T>(integer_in(value, name, std::numeric_limits<T>::min(), kHigh));
}

// Positive seconds, rounded up. None gives 0, which is the library's "default".
int64_t to_timeout_ms(nb::handle seconds);

// A sequence of extents, or a single one.
std::vector<int64_t> to_shape(nb::handle shape);

}  // namespace tilewire::python
