// The float formats, decoded without the library: references must not share its mistakes.
#pragma once

#include <tilewire.h>

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace tilewire::harness {

class FloatFormat {
 public:
  explicit FloatFormat(tw_dtype dtype)
      : bytes_(tw_dtype_size(dtype)),
        exponent_bits_(dtype == TW_FLOAT16 ? 5 : 8),
        fraction_bits_((8 * static_cast<int>(bytes_)) - 1 - exponent_bits_) {}

  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] uint32_t sign_bit() const { return 1U << (exponent_bits_ + fraction_bits_); }
  [[nodiscard]] uint32_t fraction_mask() const { return (1U << fraction_bits_) - 1; }
  // The bits of 2^exponent.
  [[nodiscard]] uint32_t power_of_two(int exponent) const {
    return static_cast<uint32_t>(bias() + exponent) << fraction_bits_;
  }
  // Rounding a normal number errs by at most this share of it.
  [[nodiscard]] double roundoff() const { return exp2(-fraction_bits_ - 1); }
  [[nodiscard]] double least_subnormal() const { return exp2(1 - bias() - fraction_bits_); }

  [[nodiscard]] uint32_t load(const std::byte* array, size_t index) const {
    return bytes_ == 2 ? load_as<uint16_t>(array, index) : load_as<uint32_t>(array, index);
  }
  void store(std::byte* array, size_t index, uint32_t bits) const {
    static_assert(std::endian::native == std::endian::little);
    std::memcpy(array + (index * bytes_), &bits, bytes_);
  }

  [[nodiscard]] double decode(uint32_t bits) const {
    const int exponent = static_cast<int>((bits & (sign_bit() - 1)) >> fraction_bits_);
    const uint32_t fraction = bits & fraction_mask();
    double size = (fraction + fraction_mask() + 1) * exp2(exponent - bias() - fraction_bits_);
    if (exponent == 0) size = fraction * least_subnormal();
    if (exponent == (2 * bias()) + 1) size = fraction == 0 ? INFINITY : NAN;
    return size * ((bits & sign_bit()) == 0 ? 1 : -1);
  }

 private:
  template <class Bits>
  static Bits load_as(const std::byte* array, size_t index) {
    Bits bits = 0;
    std::memcpy(&bits, array + (index * sizeof bits), sizeof bits);
    return bits;
  }
  static double exp2(int exponent) {
    return std::bit_cast<double>(static_cast<uint64_t>(1023 + exponent) << 52);
  }
  [[nodiscard]] int bias() const { return (1 << (exponent_bits_ - 1)) - 1; }

  size_t bytes_;
  int exponent_bits_;
  int fraction_bits_;
};

}  // namespace tilewire::harness
