#include "support/floats.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace tilewire::test {
namespace {

struct Format {
  explicit Format(tw_dtype dtype) {
    if (dtype == TW_FLOAT16) exponent = 5;
    mantissa = 8 * static_cast<int>(tw_dtype_size(dtype)) - 1 - exponent;
  }

  [[nodiscard]] int bias() const { return (1 << (exponent - 1)) - 1; }
  [[nodiscard]] uint64_t sign() const { return uint64_t{1} << (exponent + mantissa); }
  [[nodiscard]] uint64_t implicit_one() const { return uint64_t{1} << mantissa; }
  [[nodiscard]] uint64_t infinity() const { return sign() - implicit_one(); }

  int exponent = 8;
  int mantissa;
};

// Several times faster than ldexp, which would dominate the tests.
double two_to(int power) {
  return std::bit_cast<double>(static_cast<uint64_t>(power + 1023) << 52);
}

}  // namespace

uint64_t encode(double value, tw_dtype dtype) {
  if (dtype == TW_FLOAT64) return std::bit_cast<uint64_t>(value);
  if (dtype == TW_INT32 || dtype == TW_INT64) return static_cast<int64_t>(value);

  const Format format(dtype);
  const uint64_t sign = std::signbit(value) ? format.sign() : 0;
  const double magnitude = std::abs(value);
  if (std::isnan(value)) return sign | format.infinity() | format.implicit_one() / 2;
  if (magnitude >= two_to(format.bias() + 1)) return sign | format.infinity();

  // Count the steps of the binade. Rounding up may carry into the exponent, and on to infinity.
  const int lowest = 1 - format.bias();
  const int binade =
      std::max(static_cast<int>(std::bit_cast<uint64_t>(magnitude) >> 52) - 1023, lowest);
  const uint64_t steps = std::llrint(magnitude * two_to(format.mantissa - binade));
  return sign | ((binade - lowest) * format.implicit_one() + steps);
}

double decode(uint64_t bits, tw_dtype dtype) {
  if (dtype == TW_FLOAT64) return std::bit_cast<double>(bits);

  const Format format(dtype);
  const double sign = 1 - 2 * static_cast<int>(bits >> (format.exponent + format.mantissa) & 1);
  const uint64_t magnitude = bits & (format.sign() - 1);
  if (magnitude > format.infinity()) return std::numeric_limits<double>::quiet_NaN();
  if (magnitude == format.infinity()) return sign * std::numeric_limits<double>::infinity();

  const int field = std::max(static_cast<int>(magnitude >> format.mantissa), 1);
  const auto steps = static_cast<int64_t>(magnitude - (field - 1) * format.implicit_one());
  return sign * static_cast<double>(steps) * two_to(field - format.bias() - format.mantissa);
}

double epsilon(tw_dtype dtype) { return two_to(-Format(dtype).mantissa); }

double largest(tw_dtype dtype) { return decode(Format(dtype).infinity() - 1, dtype); }

uint64_t ordinary_bits(uint64_t noise, tw_dtype dtype) {
  const Format format(dtype);
  const uint64_t field = format.bias() - 4 + (noise >> 61);
  return (noise & (format.sign() | (format.implicit_one() - 1))) | field << format.mantissa;
}

}  // namespace tilewire::test
