// Packed rows: 8-bit values and FP32 scales. docs/formats.md gives their errors.
//
//   TW_INT8_ROW, TW_FP8_ROW         a header (the scale, and an int32 mode), then the values
//   TW_INT8_GROUPS, TW_FP8_GROUPS   the values, then a scale for each kGroupElements of them
//
// Each part is padded with zeros to kPackedUnit bytes. A row needs no alignment.
#pragma once

#include <math.h>

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/floats.hpp"

namespace tilewire::kernels {

inline constexpr size_t kPackedUnit = 32;
inline constexpr size_t kGroupElements = 128;

TW_FN constexpr bool is_packed(tw_dtype dtype) {
  return dtype >= TW_INT8_ROW && dtype <= TW_FP8_GROUPS;
}
TW_FN constexpr bool has_groups(tw_dtype packed) {
  return packed == TW_INT8_GROUPS || packed == TW_FP8_GROUPS;
}
TW_FN constexpr bool has_float8(tw_dtype packed) {
  return packed == TW_FP8_ROW || packed == TW_FP8_GROUPS;
}

// The byte offsets of a packed row's values and of its scales.
TW_FN constexpr size_t packed_values(tw_dtype packed) {
  return has_groups(packed) ? 0 : kPackedUnit;
}
TW_FN constexpr size_t packed_scales(tw_dtype packed, size_t elements) {
  return has_groups(packed) ? round_up(elements, kPackedUnit) : 0;
}

TW_FN constexpr size_t scale_count(tw_dtype packed, size_t elements) {
  return has_groups(packed) ? (elements + kGroupElements - 1) / kGroupElements : 1;
}

TW_FN constexpr size_t packed_bytes(tw_dtype packed, size_t elements) {
  return round_up(elements, kPackedUnit) +
         round_up(scale_count(packed, elements) * sizeof(float), kPackedUnit);
}

// Of a row of any type.
TW_FN constexpr size_t row_bytes_of(tw_dtype dtype, size_t elements) {
  return is_packed(dtype) ? packed_bytes(dtype, elements) : elements * tw_dtype_size(dtype);
}

// The arithmetic, element by element. Cores do whole rows: see quantize and sum in serial_ops.hpp.
namespace packing {

// The largest magnitude among the values.
TW_FN constexpr float limit(tw_dtype packed) { return has_float8(packed) ? 448.0F : 127.0F; }

// A peak counts as at least 2^-117, so that its scale is normal and its inverse finite, and as less
// than FLT_MAX, so that the limit times its scale is finite.
inline constexpr uint32_t kLeastPeakBits = (127 - 117) << 23;
inline constexpr uint32_t kMostPeakBits = kInfinityBits - 2;
inline constexpr uint32_t kNanBits = 0x7FC00000;
inline constexpr float kLargestHalf = 65504.0F;

// Ascend's Q/D v3 multiplies in float16.
TW_FN constexpr bool has_half_products(tw_dtype packed, tw_dtype dtype) {
  return packed == TW_INT8_ROW && dtype == TW_FLOAT16;
}

struct Scaling {
  float scale;
  float inverse;  // 0 if the scale is NaN: the values are then zeros.
};

// `peak_bits` are those of the largest magnitude, as a float; any NaN is larger than infinity.
TW_FN Scaling scaling(tw_dtype packed, tw_dtype dtype, uint32_t peak_bits) {
  if (peak_bits == 0) return {1.0F, 1.0F};
  if (peak_bits >= kInfinityBits) return {same_bits<float>(kNanBits), 0.0F};
  const auto peak = same_bits<float>(smaller(larger(peak_bits, kLeastPeakBits), kMostPeakBits));
  const float inverse = limit(packed) / peak;
  const bool narrows = has_half_products(packed, dtype) && inverse <= kLargestHalf;
  return {peak / limit(packed), narrows ? from_float16(to_float16(inverse)) : inverse};
}

TW_FN uint8_t encode(tw_dtype packed, tw_dtype dtype, float element, float inverse) {
  if (inverse == 0) return 0;
  float product = element * inverse;
  if (has_float8(packed)) return to_float8(product);
  if (has_half_products(packed, dtype)) product = from_float16(to_float16(product));
  return static_cast<uint8_t>(static_cast<int32_t>(rintf(product)));
}

TW_FN float decode(tw_dtype packed, uint8_t value) {
  return has_float8(packed) ? from_float8(value) : static_cast<float>(static_cast<int8_t>(value));
}

// Writes all of a row but its values and scales.
TW_FN void write_frame(TW_GLOBAL void* row, tw_dtype packed, size_t elements) {
  const size_t used = scale_count(packed, elements) * sizeof(float);
  TW_GLOBAL char* after_scales = at<char>(row, packed_scales(packed, elements) + used);
  memset(after_scales, 0, round_up(used, kPackedUnit) - used);
  memset(at<char>(row, packed_values(packed) + elements), 0,
         round_up(elements, kPackedUnit) - elements);
  if (has_groups(packed)) return;
  const int32_t mode = has_float8(packed) ? 2 : 1;
  memcpy(after_scales, &mode, sizeof(mode));
}

// Writes scale number `group`, and the values that it covers.
TW_FN void write_group(TW_GLOBAL void* row, tw_dtype packed, const TW_GLOBAL void* source,
                       tw_dtype dtype, size_t elements, size_t group) {
  const size_t begin = group * kGroupElements;
  const size_t end = has_groups(packed) ? smaller(begin + kGroupElements, elements) : elements;
  const auto* bytes = static_cast<const TW_GLOBAL char*>(source);
  const size_t width = tw_dtype_size(dtype);
  uint32_t peak_bits = 0;
  for (size_t i = begin; i < end; ++i) {
    const auto bits = same_bits<uint32_t>(read_float(bytes + (i * width), dtype));
    peak_bits = larger(peak_bits, bits & kMagnitudeMask);
  }
  const Scaling by = scaling(packed, dtype, peak_bits);
  memcpy(at<char>(row, packed_scales(packed, elements) + (group * sizeof(float))), &by.scale,
         sizeof(float));
  auto* values = at<uint8_t>(row, packed_values(packed));
  for (size_t i = begin; i < end; ++i) {
    values[i] = encode(packed, dtype, read_float(bytes + (i * width), dtype), by.inverse);
  }
}

// What value `index` of a packed term is multiplied by.
TW_FN float factor(const tw_term& term, size_t elements, size_t index) {
  const auto* row = static_cast<const TW_GLOBAL uint8_t*>(term.row);
  const size_t group = has_groups(term.dtype) ? index / kGroupElements : 0;
  const auto scale =
      read_unaligned<float>(row + packed_scales(term.dtype, elements) + (group * sizeof(float)));
  return scale * term.weight;
}

TW_FN float add(float total, const tw_term& term, size_t elements, size_t index) {
  const auto* values = static_cast<const TW_GLOBAL uint8_t*>(term.row) + packed_values(term.dtype);
  return fmaf(decode(term.dtype, values[index]), factor(term, elements, index), total);
}

}  // namespace packing
}  // namespace tilewire::kernels
