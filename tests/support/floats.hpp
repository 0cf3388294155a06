// The tests' own conversions, made from the definition of each format. None is the library's.
#pragma once

#include <array>
#include <cstdint>

#include "tilewire.h"

namespace tilewire::test {

inline constexpr std::array kRowTypes{TW_FLOAT16, TW_BFLOAT16, TW_FLOAT32};
inline constexpr std::array kFloatTypes{TW_FLOAT16, TW_BFLOAT16, TW_FLOAT32, TW_FLOAT64};

// The bits of `value` in `dtype`: the nearest, ties to even. For an integer type it must be whole.
uint64_t encode(double value, tw_dtype dtype);
double decode(uint64_t bits, tw_dtype dtype);

inline double round_to(tw_dtype dtype, double value) { return decode(encode(value, dtype), dtype); }

// The rest is for row types.

// The gap between 1 and the next value.
double epsilon(tw_dtype dtype);
// The least subnormal.
inline double tiniest(tw_dtype dtype) { return decode(1, dtype); }
double largest(tw_dtype dtype);

// A value of either sign, from 1/16 to under 16, with a full mantissa taken from `noise`.
uint64_t ordinary_bits(uint64_t noise, tw_dtype dtype);

}  // namespace tilewire::test
