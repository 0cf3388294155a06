#include "scalars.hpp"

#include <cmath>

namespace tilewire::python {

int64_t integer_in(nb::handle value, const char* name, int64_t low, int64_t high) {
  if (!PyIndex_Check(value.ptr())) refuse("{} must be an integer, not {}", name, class_of(value));
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (number == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  if (overflow < 0 || (overflow == 0 && number < low)) {
    refuse("{} is {}, but must be at least {}", name, text_of(value), low);
  }
  if (overflow > 0 || number > high) {
    refuse("{} is {}, but must be at most {}", name, text_of(value), high);
  }
  return number;
}

int64_t to_timeout_ms(nb::handle seconds) {
  if (seconds.is_none()) return 0;
  double value = 0;
  if (!nb::try_cast(seconds, value)) {
    refuse("timeout must be a number of seconds, not {}", class_of(seconds));
  }
  if (std::isnan(value) || value <= 0) {
    refuse("timeout is {}, but must be a positive number of seconds, or None", value);
  }
  constexpr double kLongestSeconds = 1e9;  // Three decades stand in for infinity.
  return static_cast<int64_t>(std::ceil(std::min(value, kLongestSeconds) * 1000));
}

std::vector<int64_t> to_shape(nb::handle shape) {
  const auto extent = [](nb::handle value) {
    return integer_in(value, "an extent of shape", 0, std::numeric_limits<int64_t>::max());
  };
  if (!PySequence_Check(shape.ptr())) return {extent(shape)};
  std::vector<int64_t> extents;
  for (const nb::handle value : shape) extents.push_back(extent(value));
  return extents;
}

}  // namespace tilewire::python
