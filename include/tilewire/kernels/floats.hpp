// Conversions of single elements, exact to IEEE 754, in integer arithmetic that any device has.
#pragma once

#include <string.h>

#include "tilewire/kernels/core.hpp"

namespace tilewire::kernels {

template <class T>
TW_FN T read_unaligned(const TW_GLOBAL void* source) {
  T value;
  memcpy(&value, source, sizeof(T));
  return value;
}

template <class To, class From>
TW_FN To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

inline constexpr uint32_t kMagnitudeMask = 0x7FFFFFFF;
inline constexpr uint32_t kInfinityBits = 0x7F800000;

// The bits of the smallest float that rounds to infinity in `dtype`: 65520 for float16.
TW_FN constexpr uint32_t overflow_bits(tw_dtype dtype) {
  return dtype == TW_FLOAT16 ? 0x477FF000 : 0x7F7F8000;
}

// `value >> bits`, rounded to nearest with ties to even.
TW_FN constexpr uint32_t shift_to_even(uint32_t value, uint32_t bits) {
  return (value + (1U << (bits - 1)) - 1 + ((value >> bits) & 1)) >> bits;
}

TW_FN float from_bfloat16(uint16_t bits) { return same_bits<float>(uint32_t{bits} << 16); }

TW_FN uint16_t to_bfloat16(float value) {
  const auto bits = same_bits<uint32_t>(value);
  const bool nan = (bits & kMagnitudeMask) > kInfinityBits;
  return static_cast<uint16_t>(nan ? (bits >> 16) | 0x40 : shift_to_even(bits, 16));
}

// The exponent biases are 127 and 15, and float has 13 more bits of significand.
inline constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;

TW_FN float from_float16(uint16_t bits) {
  const uint32_t sign = (uint32_t{bits} & 0x8000) << 16;
  const uint32_t magnitude = uint32_t{bits} & 0x7FFF;
  if (magnitude >= 0x7C00) return same_bits<float>(sign | kInfinityBits | (magnitude << 13));
  if (magnitude >= 0x400) return same_bits<float>(sign | ((magnitude << 13) + kFloat16Rebias));
  return same_bits<float>(sign | same_bits<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
}

TW_FN uint16_t to_float16(float value) {
  const uint32_t magnitude = same_bits<uint32_t>(value) & kMagnitudeMask;
  const uint32_t exponent = magnitude >> 23;
  uint32_t half = 0;
  if (magnitude > kInfinityBits) {
    half = 0x7E00 | ((magnitude >> 13) & 0x3FF);
  } else if (magnitude >= overflow_bits(TW_FLOAT16)) {
    half = 0x7C00;
  } else if (exponent >= 127 - 14) {
    half = shift_to_even(magnitude - kFloat16Rebias, 13);
  } else if (exponent >= 127 - 25) {  // Subnormal: count in units of 2^-24.
    half = shift_to_even((magnitude & 0x7FFFFF) | 0x800000, 126 - exponent);
  }
  return static_cast<uint16_t>(((same_bits<uint32_t>(value) >> 16) & 0x8000) | half);
}

// E4M3 has a bias of 7, and 20 bits fewer than float. These two know only its finite values: the
// first reads its NaN as 480, and the second takes no magnitude above 464.
inline constexpr uint32_t kFloat8Rebias = (127 - 7) << 23;

TW_FN float from_float8(uint8_t bits) {
  const uint32_t sign = (uint32_t{bits} & 0x80) << 24;
  const uint32_t magnitude = uint32_t{bits} & 0x7F;
  if (magnitude >= 8) return same_bits<float>(sign | ((magnitude << 20) + kFloat8Rebias));
  return same_bits<float>(sign | same_bits<uint32_t>(static_cast<float>(magnitude) * 0x1p-9F));
}

TW_FN uint8_t to_float8(float value) {
  const uint32_t magnitude = same_bits<uint32_t>(value) & kMagnitudeMask;
  const uint32_t exponent = magnitude >> 23;
  uint32_t bits = 0;
  if (exponent >= 127 - 6) {
    bits = shift_to_even(magnitude - kFloat8Rebias, 20);
  } else if (exponent >= 127 - 10) {  // Subnormal: count in units of 2^-9.
    bits = shift_to_even((magnitude & 0x7FFFFF) | 0x800000, 141 - exponent);
  }
  return static_cast<uint8_t>(((same_bits<uint32_t>(value) >> 24) & 0x80) | bits);
}

TW_FN float read_float(const TW_GLOBAL void* source, tw_dtype dtype) {
  if (dtype == TW_FLOAT32) return read_unaligned<float>(source);
  if (dtype == TW_FLOAT64) return static_cast<float>(read_unaligned<double>(source));
  const auto bits = read_unaligned<uint16_t>(source);
  return dtype == TW_FLOAT16 ? from_float16(bits) : from_bfloat16(bits);
}

// `dtype` is float16, bfloat16 or float32.
TW_FN void write_float(TW_GLOBAL void* target, tw_dtype dtype, float value) {
  if (dtype == TW_FLOAT32) {
    memcpy(target, &value, sizeof(value));
    return;
  }
  const uint16_t bits = dtype == TW_FLOAT16 ? to_float16(value) : to_bfloat16(value);
  memcpy(target, &bits, sizeof(bits));
}

}  // namespace tilewire::kernels
