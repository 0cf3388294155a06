// E4M3 values straight from the bits of a 16-bit row, with no floats in between.
//
// While an element and its value are both normal, doubling the one adds 8 to the other. So the
// value is the top of the element's bits plus an offset, which depends only on the fractions of the
// element and the peak. Each 16th of a power of two holds at most one step from a value to the
// next, so one offset serves it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <ranges>

#include "tilewire/kernels/packed.hpp"

namespace tilewire::cpu {

template <tw_dtype Type>
class Float8Tables {
 public:
  static constexpr int kFractionBits = Type == TW_FLOAT16 ? 10 : 7;
  static constexpr int kPartBits = kFractionBits - 4;  // of an element within its 16th
  static constexpr int kSpareBits = kFractionBits - 3;

  // For magnitudes from `least` to the peak, modulo 2^16:
  //   value = (magnitude + offsets[its 16th] + base) >> kSpareBits
  struct Table {
    const std::array<uint8_t, 16>& offsets;
    uint16_t base;
    uint16_t least;
  };

  static const Float8Tables& get() {
    static const Float8Tables kTables;
    return kTables;
  }

  [[nodiscard]] Table under(uint32_t peak_bits) const {
    const auto peak = static_cast<int>(peak_bits);
    // packing::scaling treats lower peaks apart, and 448 is 2^14.8 times the least normal value.
    constexpr int kLeast = Type == TW_FLOAT16 ? kBinade : kernels::packing::kLeastPeakBits >> 16;
    const int fraction = peak & (kBinade - 1);
    return {offsets_[fraction], static_cast<uint16_t>(bases_[fraction] + kOne - (peak - fraction)),
            static_cast<uint16_t>(std::max(kLeast, peak - (29 * kBinade / 2)))};
  }

 private:
  static constexpr int kBinade = 1 << kFractionBits;
  static constexpr int kOne = Type == TW_FLOAT16 ? 0x3C00 : 0x3F80;

  // From the definition, for peaks from 1 to 2 and elements from 1/2 to 1.
  Float8Tables() {
    namespace packing = kernels::packing;
    const auto as_float = [](int bits) {
      const auto narrow = static_cast<uint16_t>(bits);
      return kernels::read_float(&narrow, Type);
    };
    for (int fraction = 0; fraction < kBinade; ++fraction) {
      const auto peak = kernels::same_bits<uint32_t>(as_float(kOne + fraction));
      const float inverse = packing::scaling(TW_FP8_ROW, Type, peak).inverse;
      const auto value = [&](int bits) -> int {
        return packing::encode(TW_FP8_ROW, Type, as_float(bits), inverse);
      };
      // The offsets that fit a 16th are a range, and some byte above one base lies in each range.
      std::array<int, 16> lowest{};
      int base = INT32_MAX;
      for (int part = 0; part < 16; ++part) {
        const int first = kOne - kBinade + (part << kPartBits);
        const auto all = std::views::iota(first, first + (1 << kPartBits));
        const int start = value(first);
        const auto step =
            std::ranges::partition_point(all, [&](int x) { return value(x) == start; });
        const int highest =
            ((start + 1) << kSpareBits) - first - static_cast<int>(step - all.begin());
        lowest[part] = step == all.end() ? (start << kSpareBits) - first : highest;
        base = std::min(base, highest);
      }
      bases_[fraction] = static_cast<uint16_t>(base);
      std::ranges::transform(lowest, offsets_[fraction].begin(),
                             [base](int offset) { return std::max(offset - base, 0); });
    }
  }

  alignas(16) std::array<std::array<uint8_t, 16>, kBinade> offsets_{};
  std::array<uint16_t, kBinade> bases_{};
};

}  // namespace tilewire::cpu
