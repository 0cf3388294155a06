#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <type_traits>

#include "devices/cpu/float8_tables.hpp"
#include "devices/cpu/rows.hpp"
#include "tilewire/kernels/packed.hpp"
#include "tilewire/kernels/serial_ops.hpp"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "devices/cpu/quantize.cpp"
#include <hwy/foreach_target.h>

#include "devices/cpu/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tilewire::cpu::HWY_NAMESPACE {
namespace {

#ifdef TILEWIRE_VECTORS

namespace packing = kernels::packing;
using kernels::kGroupElements;

using Bytes = hn::Repartition<uint8_t, Floats>;
using Byte = hn::Vec<Bytes>;

// Four vectors of floats make one of values.
using Quad = Float[4];

// A float's last bit counts steps of E4M3 if it is added to this times its power of two. The second
// term is even and changes no rounding, but takes the exponent's bias off (bits >> 20) +
// int16(bits).
constexpr float kCountsSteps = 0x1p20F + ((65536 - (8 * (127 + 20 - 6))) / 8.0F);

HWY_INLINE Float count_steps(Float value) {
  const Word power = hn::And(hn::BitCast(Words(), value), hn::Set(Words(), kernels::kInfinityBits));
  const Word least = hn::BitCast(Words(), hn::Set(Floats(), 0x1p-6F));  // Subnormals lie below.
  return hn::MulAdd(hn::BitCast(Floats(), hn::Max(power, least)), hn::Set(Floats(), kCountsSteps),
                    hn::Abs(value));
}

// to_int8 and to_float8 round to nearest even, and in_order must follow them.
#if HWY_TARGET == HWY_AVX2

// Highway 1.0 would order the lanes after each pack, which doubles the work.
template <class Convert>
HWY_INLINE Byte pack(const Quad& values, int shift, Convert convert) {
  const auto pair = [&](size_t low) HWY_ATTR {
    const __m256i shorts = _mm256_packs_epi32(convert(values[low]), convert(values[low + 1]));
    return _mm256_srli_epi16(shorts, shift);
  };
  return {_mm256_packs_epi16(pair(0), pair(2))};
}

HWY_INLINE Byte to_int8(const Quad& values) {
  return pack(values, 0, [](Float value) HWY_ATTR { return _mm256_cvtps_epi32(value.raw); });
}

HWY_INLINE Byte to_float8(const Quad& values) {
  const Byte signs =
      pack(values, 0, [](Float value) HWY_ATTR { return _mm256_castps_si256(value.raw); });
  const Byte sizes = pack(values, 4, [](Float value) HWY_ATTR {
    // The high half and 16 times the low one.
    return _mm256_madd_epi16(_mm256_castps_si256(count_steps(value).raw),
                             _mm256_set1_epi32(0x10010));
  });
  return hn::OrAnd(sizes, signs, hn::Set(Bytes(), 0x80));
}

HWY_INLINE Byte in_order(Byte packed) {
  return {_mm256_permutevar8x32_epi32(packed.raw, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))};
}

#else

// The low byte of each lane.
template <class Convert>
HWY_INLINE Byte pack(const Quad& values, Convert convert) {
  const hn::Repartition<uint16_t, Floats> shorts;
  const auto pair = [&](size_t low) HWY_ATTR {
    return hn::BitCast(Bytes(),
                       hn::ConcatEven(shorts, hn::BitCast(shorts, convert(values[low + 1])),
                                      hn::BitCast(shorts, convert(values[low]))));
  };
  return hn::ConcatEven(Bytes(), pair(2), pair(0));
}

HWY_INLINE Byte to_int8(const Quad& values) {
  // The last bit of this sum counts ones.
  return pack(values,
              [](Float value) HWY_ATTR { return hn::Add(value, hn::Set(Floats(), 0x1.8p23F)); });
}

HWY_INLINE Byte to_float8(const Quad& values) {
  return pack(values, [](Float value) HWY_ATTR {
    const Word steps = hn::BitCast(Words(), count_steps(value));
    return hn::OrAnd(hn::Add(hn::ShiftRight<20>(steps), steps),
                     hn::ShiftRight<24>(hn::BitCast(Words(), value)), hn::Set(Words(), 0x80));
  });
}

HWY_INLINE Byte in_order(Byte packed) { return packed; }

#endif

enum class Product : uint8_t {
  kFloat,
  kHalf,      // It is rounded to float16.
  kOfHalves,  // The same, and both its factors are float16 too.
};

template <Product How>
HWY_INLINE Float multiply(Float element, Float inverse) {
  if constexpr (How == Product::kOfHalves) {
    // The product has 22 bits. Adding 2^13 times itself rounds it to 11, and taking that off again
    // is exact. float16's subnormals would round otherwise, but become 0 either way.
    const Float sum = hn::Mul(element, hn::Mul(inverse, hn::Set(Floats(), 0x1p13F + 1)));
    return hn::NegMulAdd(element, hn::Mul(inverse, hn::Set(Floats(), 0x1p13F)), sum);
  }
  const Float product = hn::Mul(element, inverse);
  return How == Product::kHalf ? widen(narrow<TW_FLOAT16>(product)) : product;
}

// The search for the peaks was the first to read a stretch, and left memory idle after it. So while
// it is encoded, as much is fetched from after it: the next stretch, or most likely the next row.
template <tw_dtype Type>
HWY_INLINE void prefetch_values(const char* source) {
  for (size_t line = 0; line < kVectorBytes * width(Type); line += kLineBytes) {
    hwy::Prefetch(source + line);
  }
}

// Writes the values of whole groups. `inverses` are theirs, or the row's.
template <tw_dtype Packed, tw_dtype Type, Product How = Product::kFloat>
HWY_NOINLINE void encode(uint8_t* HWY_RESTRICT values, const char* source, size_t groups,
                         const float* HWY_RESTRICT inverses, size_t ahead_bytes) {
  const size_t elements = groups * kGroupElements;
  Quad products;
  const auto begin = [&](size_t index) HWY_ATTR {
    const char* bytes = source + (index * width(Type));
    prefetch_values<Type>(bytes + ahead_bytes);
    const Float inverse =
        hn::Set(Floats(), inverses[kernels::has_groups(Packed) ? index / kGroupElements : 0]);
    for (size_t v = 0; v < std::size(products); ++v) {
      products[v] = multiply<How>(load<Type>(bytes + (v * kLanes * width(Type))), inverse);
    }
  };
  const auto round = [&] HWY_ATTR {
    return kernels::has_float8(Packed) ? to_float8(products) : to_int8(products);
  };
  const auto end = [&](Byte packed, size_t index)
                       HWY_ATTR { hn::StoreU(in_order(packed), Bytes(), values + index); };

  // Three vectors are under way at once: one's chain of steps is too long for a CPU to look past.
  begin(0);
  Byte packed = round();
  begin(kVectorBytes);
  for (size_t index = 2 * kVectorBytes; index < elements; index += kVectorBytes) {
    end(packed, index - (2 * kVectorBytes));
    packed = round();
    begin(index);
  }
  end(packed, elements - (2 * kVectorBytes));
  end(round(), elements - kVectorBytes);
}

// Makes E4M3 values by one of Float8Tables, in lanes of 16 bits.
template <tw_dtype Type>
class Lookup {
 public:
  using Tables = Float8Tables<Type>;

  HWY_INLINE explicit Lookup(const Tables::Table& table)
      : offsets_(hn::LoadDup128(Bytes(), table.offsets.data())),
        // A lane's upper byte looks up the first offset.
        base_(hn::Set(Shorts(),
                      static_cast<int16_t>((table.base - (table.offsets[0] << 8)) << kToTop))),
        least_(hn::Set(Shorts(), static_cast<int16_t>(table.least))) {}

  // False if the values are wrong, because an element is too small.
  HWY_INLINE bool encode_group(uint8_t* values, const char* source, size_t ahead_bytes) const {
    Short least = least_;
    for (size_t index = 0; index < kGroupElements; index += kVectorBytes) {
      const char* bytes = source + (index * width(Type));
      prefetch_values<Type>(bytes + ahead_bytes);
      const Byte low = in_upper_bytes(bytes, least);
      const Byte high = in_upper_bytes(bytes + kVectorBytes, least);
      hn::StoreU(hn::ConcatOdd(Bytes(), high, low), Bytes(), values + index);
    }
    return hn::AllTrue(Shorts(), hn::Eq(least, least_));
  }

 private:
  static constexpr int kToTop = 8 - Tables::kSpareBits;

  HWY_INLINE Byte in_upper_bytes(const char* source, Short& least) const {
    const Short bits = hn::LoadU(Shorts(), reinterpret_cast<const int16_t*>(source));
    const Short size = hn::And(bits, hn::Set(Shorts(), INT16_MAX));
    least = hn::Min(least, size);
    const Short part = hn::And(hn::ShiftRight<Tables::kPartBits>(bits), hn::Set(Shorts(), 15));
    const Short offset = hn::TableLookupBytes(offsets_, part);
    // Both are the sign, plus the sum moved to the top.
    const Short value =
        kToTop == 1 ? hn::Add(hn::Add(bits, size), hn::Add(offset, offset))
                    : hn::Add(hn::Sub(bits, size), hn::ShiftLeft<kToTop>(hn::Add(size, offset)));
    return hn::BitCast(Bytes(), hn::Add(value, base_));
  }

  Byte offsets_;
  Short base_;
  Short least_;
};

// Encodes from `group` on, up to the first that a table does not serve, and returns that one.
template <tw_dtype Packed, tw_dtype Type>
HWY_NOINLINE size_t look_up(uint8_t* values, const char* source, size_t group, size_t groups,
                            const uint32_t* peaks) {
  constexpr size_t kGroupBytes = kGroupElements * width(Type);
  const auto& tables = Float8Tables<Type>::get();
  Lookup<Type> lookup(tables.under(peaks[0]));
  for (; group < groups; ++group) {
    if constexpr (kernels::has_groups(Packed)) lookup = Lookup<Type>(tables.under(peaks[group]));
    if (!lookup.encode_group(values + (group * kGroupElements), source + (group * kGroupBytes),
                             groups * kGroupBytes)) {
      break;
    }
  }
  return group;
}

// As encode, by tables where they serve. `peaks` have the bits of `Type`.
template <tw_dtype Packed, tw_dtype Type>
HWY_INLINE void encode_fastest(uint8_t* values, const char* source, size_t groups,
                               const float* inverses, const uint32_t* peaks) {
  constexpr size_t kGroupBytes = kGroupElements * width(Type);
  for (size_t group = 0, misses = 0; group < groups; ++misses) {
    size_t count = groups;
    if constexpr (kernels::has_float8(Packed) && Type != TW_FLOAT32) {
      group = look_up<Packed, Type>(values, source, group, groups, peaks);
      if (group == groups) return;
      // Tables pay only while most groups have no zero and nothing far below the peak.
      count = misses < 2 + (group / 4) ? 1 : groups - group;
    }
    encode<Packed, Type>(values + (group * kGroupElements), source + (group * kGroupBytes), count,
                         inverses + (kernels::has_groups(Packed) ? group : 0),
                         groups * kGroupBytes);
    group += count;
  }
}

// Magnitudes are ordered as their bits are, so they are compared without conversion.
template <tw_dtype Type>
struct Peaks {
  using Lane = std::conditional_t<Type == TW_FLOAT32, int32_t, int16_t>;
  using Lanes = hn::Repartition<Lane, Floats>;
  using Vector = hn::Vec<Lanes>;

  static constexpr size_t kGroupBytes = kGroupElements * sizeof(Lane);

  // The group's peak is in some lane.
  static HWY_INLINE Vector of_group(const char* source) {
    const auto magnitude = [&](size_t offset) HWY_ATTR {
      return hn::And(hn::LoadU(Lanes(), reinterpret_cast<const Lane*>(source + offset)),
                     hn::Set(Lanes(), hwy::LimitsMax<Lane>()));
    };
    Vector peaks = magnitude(0);
    for (size_t offset = kVectorBytes; offset < kGroupBytes; offset += kVectorBytes) {
      peaks = hn::Max(peaks, magnitude(offset));
    }
    return peaks;
  }

  // Each of `Count` groups from `first` on gets an equal share of the words, in order.
  template <size_t Count>
  static HWY_INLINE Vector side_by_side(const char* source, size_t first, size_t groups) {
    if constexpr (Count == 1) {
      return first < groups ? of_group(source + (first * kGroupBytes)) : hn::Zero(Lanes());
    } else {
      const Word low = hn::BitCast(Words(), side_by_side<Count / 2>(source, first, groups));
      const Word high =
          hn::BitCast(Words(), side_by_side<Count / 2>(source, first + (Count / 2), groups));
      return hn::Max(hn::BitCast(Lanes(), hn::ConcatEven(Words(), high, low)),
                     hn::BitCast(Lanes(), hn::ConcatOdd(Words(), high, low)));
    }
  }

  // The larger of the magnitudes in each word.
  static HWY_INLINE Word in_words(Vector peaks) {
    const Word words = hn::BitCast(Words(), peaks);
    if constexpr (Type == TW_FLOAT32) return words;
    return hn::Max(hn::ShiftRight<16>(words), hn::And(words, hn::Set(Words(), 0xFFFF)));
  }

  static HWY_INLINE Word as_float_bits(Word peaks) {
    if constexpr (Type == TW_FLOAT32) return peaks;
    if constexpr (Type == TW_BFLOAT16) return hn::ShiftLeft<16>(peaks);
    return hn::BitCast(Words(), widen(hn::TruncateTo(Halves(), peaks)));
  }

  static HWY_INLINE uint32_t of_all(const char* source, size_t groups) {
    Vector peaks = hn::Zero(Lanes());
    for (size_t group = 0; group < groups; ++group) {
      peaks = hn::Max(peaks, of_group(source + (group * kGroupBytes)));
    }
    return hn::GetLane(hn::MaxOfLanes(Words(), in_words(peaks)));
  }
};

// packing::scaling, for a group in each lane. Returns whether all are finite.
template <tw_dtype Packed>
HWY_INLINE bool scale_groups(Word peak_bits, float* scales, float* inverses) {
  const Float limit = hn::Set(Floats(), packing::limit(Packed));
  const Word clamped = hn::Clamp(peak_bits, hn::Set(Words(), packing::kLeastPeakBits),
                                 hn::Set(Words(), packing::kMostPeakBits));
  const Float exact = hn::BitCast(Floats(), peak_bits);
  const Float peak = hn::IfThenElse(hn::RebindMask(Floats(), hn::Eq(peak_bits, hn::Zero(Words()))),
                                    limit, hn::BitCast(Floats(), clamped));
  const Float nan = hn::BitCast(Floats(), hn::Set(Words(), packing::kNanBits));
  hn::StoreU(hn::IfThenElse(hn::IsFinite(exact), hn::Div(peak, limit), nan), Floats(), scales);
  hn::StoreU(hn::Div(limit, peak), Floats(), inverses);
  return hn::AllTrue(Floats(), hn::IsFinite(exact));
}

// As many groups as stay in the nearest cache between their two passes.
constexpr size_t kStretchGroups = 64;

// Up to kStretchGroups whole groups, each with its own scale.
template <tw_dtype Packed, tw_dtype Type>
HWY_NOINLINE void quantize_stretch(uint8_t* values, void* scale_bytes, const char* source,
                                   size_t groups) {
  float scales[kStretchGroups];
  float inverses[kStretchGroups];
  uint32_t peaks[kStretchGroups];
  bool finite = true;
  for (size_t first = 0; first < groups; first += kLanes) {
    const Word bits =
        Peaks<Type>::in_words(Peaks<Type>::template side_by_side<kLanes>(source, first, groups));
    hn::StoreU(bits, Words(), peaks + first);
    finite &=
        scale_groups<Packed>(Peaks<Type>::as_float_bits(bits), scales + first, inverses + first);
  }
  encode_fastest<Packed, Type>(values, source, groups, inverses, peaks);
  std::memcpy(scale_bytes, scales, groups * sizeof(float));
  for (size_t group = 0; !finite && group < groups; ++group) {
    if (std::isnan(scales[group]))
      std::memset(values + (group * kGroupElements), 0, kGroupElements);
  }
}

// Whole groups under the row's scale.
template <tw_dtype Packed, tw_dtype Type>
void encode_by(uint8_t* values, const char* source, size_t groups, float inverse, uint32_t peak) {
  const size_t bytes = groups * Peaks<Type>::kGroupBytes;
  if (groups == 0 || inverse == 0) {
    std::memset(values, 0, groups * kGroupElements);
  } else if constexpr (!packing::has_half_products(Packed, Type)) {
    encode_fastest<Packed, Type>(values, source, groups, &inverse, &peak);
  } else if (inverse <= packing::kLargestHalf) {
    encode<Packed, Type, Product::kOfHalves>(values, source, groups, &inverse, bytes);
  } else {
    encode<Packed, Type, Product::kHalf>(values, source, groups, &inverse, bytes);
  }
}

template <tw_dtype Packed, tw_dtype Type>
HWY_FLATTEN void quantize_as(void* target, const void* row, size_t elements) {
  constexpr size_t kGroupBytes = Peaks<Type>::kGroupBytes;
  packing::write_frame(target, Packed, elements);
  auto* values = kernels::at<uint8_t>(target, kernels::packed_values(Packed));
  auto* scales = kernels::at<char>(target, kernels::packed_scales(Packed, elements));
  const auto* source = static_cast<const char*>(row);
  const size_t whole = elements / kGroupElements;

  // A short last group goes through a copy that is padded with zeros.
  const size_t rest = elements % kGroupElements;
  char last[kGroupBytes];
  uint8_t last_values[kGroupElements];
  if (rest != 0) {
    std::memset(last, 0, sizeof(last));
    std::memcpy(last, source + (whole * kGroupBytes), rest * width(Type));
  }

  if constexpr (kernels::has_groups(Packed)) {
    for (size_t first = 0; first < whole; first += kStretchGroups) {
      quantize_stretch<Packed, Type>(
          values + (first * kGroupElements), scales + (first * sizeof(float)),
          source + (first * kGroupBytes), std::min(kStretchGroups, whole - first));
    }
    if (rest == 0) return;
    quantize_stretch<Packed, Type>(last_values, scales + (whole * sizeof(float)), last, 1);
  } else {
    const uint32_t peak =
        std::max(Peaks<Type>::of_all(source, whole), rest == 0 ? 0 : Peaks<Type>::of_all(last, 1));
    const uint32_t float_bits = hn::GetLane(Peaks<Type>::as_float_bits(hn::Set(Words(), peak)));
    const packing::Scaling by = packing::scaling(Packed, Type, float_bits);
    std::memcpy(scales, &by.scale, sizeof(float));
    encode_by<Packed, Type>(values, source, whole, by.inverse, peak);
    if (rest == 0) return;
    encode_by<Packed, Type>(last_values, last, 1, by.inverse, peak);
  }
  std::memcpy(values + (whole * kGroupElements), last_values, rest);
}

template <tw_dtype Packed>
void quantize_to(void* target, const void* source, tw_dtype dtype, size_t elements) {
  (dtype == TW_FLOAT16    ? quantize_as<Packed, TW_FLOAT16>
   : dtype == TW_BFLOAT16 ? quantize_as<Packed, TW_BFLOAT16>
                          : quantize_as<Packed, TW_FLOAT32>)(target, source, elements);
}

void quantize_row(void* target, tw_dtype packed, const void* source, tw_dtype dtype,
                  size_t elements) {
  (packed == TW_INT8_ROW      ? quantize_to<TW_INT8_ROW>
   : packed == TW_FP8_ROW     ? quantize_to<TW_FP8_ROW>
   : packed == TW_INT8_GROUPS ? quantize_to<TW_INT8_GROUPS>
                              : quantize_to<TW_FP8_GROUPS>)(target, source, dtype, elements);
}

#else

void quantize_row(void* target, tw_dtype packed, const void* source, tw_dtype dtype,
                  size_t elements) {
  kernels::SerialOps::quantize(target, packed, source, dtype, elements);
}

#endif

}  // namespace
}  // namespace tilewire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tilewire::cpu {

HWY_EXPORT(quantize_row);

void quantize(void* target, tw_dtype packed, const void* source, tw_dtype dtype, size_t elements) {
  HWY_DYNAMIC_DISPATCH(quantize_row)(target, packed, source, dtype, elements);
}

}  // namespace tilewire::cpu
#endif
