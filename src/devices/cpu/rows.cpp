#include "devices/cpu/rows.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <span>

#include "base/machine.hpp"
#include "tilewire/kernels/floats.hpp"
#include "tilewire/kernels/serial_ops.hpp"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "devices/cpu/rows.cpp"
#include <hwy/foreach_target.h>

#include "devices/cpu/vectors-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace tilewire::cpu::HWY_NAMESPACE {
namespace {

using kernels::SerialOps;

#ifdef TILEWIRE_VECTORS

// Vectors summed at once: enough to hide the latency of the multiply-add, and to fit in registers.
constexpr size_t kBlockVectors = 8;
constexpr size_t kBlockElements = kBlockVectors * kLanes;

// A sum reads more rows at once than the hardware's prefetchers follow.
constexpr size_t kPrefetchBytes = 1024;

template <bool Stream>
HWY_INLINE void put(Word bits, char* target) {
  if constexpr (Stream) {
    hn::Stream(bits, Words(), reinterpret_cast<uint32_t*>(target));
  } else {
    hn::StoreU(bits, Words(), reinterpret_cast<uint32_t*>(target));
  }
}

template <tw_dtype Type, size_t Vectors>
HWY_INLINE void prefetch(const char* source) {
  for (size_t line = 0; line < Vectors * kLanes * width(Type); line += kLineBytes) {
    hwy::Prefetch(source + line);
  }
}

template <tw_dtype Type, size_t Vectors, bool Ahead>
HWY_INLINE void accumulate(const tw_term& term, size_t index, Float (&totals)[Vectors]) {
  const char* source = static_cast<const char*>(term.row) + (index * width(Type));
  const Float weight = hn::Set(Floats(), term.weight);
  if constexpr (Ahead) prefetch<Type, Vectors>(source + kPrefetchBytes);
  for (size_t v = 0; v < Vectors; ++v) {
    totals[v] = hn::MulAdd(weight, load<Type>(source + (v * kLanes * width(Type))), totals[v]);
  }
}

// With its fields moved to their places in a float16, an E4M3 value is this many times too small.
constexpr float kFloat8Gain = 256;

// These vectors lie in one group.
template <tw_dtype Type, size_t Vectors, bool Ahead>
HWY_INLINE void accumulate_packed(const tw_term& term, size_t elements, size_t index,
                                  Float (&totals)[Vectors]) {
  const auto* values = static_cast<const int8_t*>(term.row) + kernels::packed_values(Type) + index;
  if constexpr (Ahead) {
    prefetch<TW_FLOAT8_E4M3, Vectors>(reinterpret_cast<const char*>(values) + kPrefetchBytes);
  }
  Float factor =
      hn::Set(Floats(), kernels::packing::factor({term.row, term.weight, Type}, elements, index));
  if constexpr (!kernels::has_float8(Type)) {
    for (size_t v = 0; v < Vectors; ++v) {
      const auto bytes = hn::LoadU(hn::Rebind<int8_t, Floats>(), values + (v * kLanes));
      totals[v] =
          hn::MulAdd(hn::ConvertTo(Floats(), hn::PromoteTo(Ints(), bytes)), factor, totals[v]);
    }
  } else {
    factor = hn::Mul(factor, hn::Set(Floats(), kFloat8Gain));
    int16_t float16s[Vectors * kLanes];
    const hn::CappedTag<int16_t, Vectors * kLanes> shorts;
    for (size_t i = 0; i < std::size(float16s); i += hn::Lanes(shorts)) {
      const auto wide =
          hn::PromoteTo(shorts, hn::LoadU(hn::Rebind<int8_t, decltype(shorts)>(), values + i));
      hn::StoreU(hn::AndNot(hn::Set(shorts, 0x4000), hn::ShiftLeft<7>(wide)), shorts, float16s + i);
    }
    // Keeps them in memory, from where x86 converts at twice the rate.
    if constexpr (HWY_ARCH_X86 != 0) asm("" : "+m"(float16s));
    for (size_t v = 0; v < Vectors; ++v) {
      const Float value = load<TW_FLOAT16>(reinterpret_cast<const char*>(float16s + (v * kLanes)));
      totals[v] = hn::MulAdd(value, factor, totals[v]);
    }
  }
}

// Sums the `Vectors` vectors from element `index` on, and raises `peak` to the top 16 bits of the
// results' magnitudes. `Ahead` prefetches further along the same rows. `Packed` allows such terms.
template <tw_dtype Type, size_t Vectors, bool Stream, bool Packed, bool Ahead = true>
HWY_INLINE void sum_block(char* target, const tw_term* terms, size_t count, size_t elements,
                          size_t index, Short& peak) {
  Float totals[Vectors];
  for (Float& total : totals) total = hn::Set(Floats(), -0.0F);
  for (const tw_term* term = terms; term != terms + count; ++term) {
    if (Packed && term->dtype == TW_INT8_ROW) {
      accumulate_packed<TW_INT8_ROW, Vectors, Ahead>(*term, elements, index, totals);
    } else if (Packed && term->dtype == TW_FP8_ROW) {
      accumulate_packed<TW_FP8_ROW, Vectors, Ahead>(*term, elements, index, totals);
    } else if (Packed && term->dtype == TW_INT8_GROUPS) {
      accumulate_packed<TW_INT8_GROUPS, Vectors, Ahead>(*term, elements, index, totals);
    } else if (Packed && term->dtype == TW_FP8_GROUPS) {
      accumulate_packed<TW_FP8_GROUPS, Vectors, Ahead>(*term, elements, index, totals);
    } else if (HWY_LIKELY(term->dtype == Type)) {
      accumulate<Type, Vectors, Ahead>(*term, index, totals);
    } else if (term->dtype == TW_FLOAT32) {
      accumulate<TW_FLOAT32, Vectors, Ahead>(*term, index, totals);
    } else if (term->dtype == TW_FLOAT16) {
      accumulate<TW_FLOAT16, Vectors, Ahead>(*term, index, totals);
    } else {
      accumulate<TW_BFLOAT16, Vectors, Ahead>(*term, index, totals);
    }
  }
  target += index * width(Type);
  const auto note = [&peak](auto bits) HWY_ATTR {
    const Word magnitudes = hn::Set(Words(), Type == TW_FLOAT32 ? 0x7FFF0000 : 0x7FFF7FFF);
    const Word kept = hn::And(hn::BitCast(Words(), bits), magnitudes);
    peak = hn::Max(peak, hn::BitCast(Shorts(), kept));
  };
  if constexpr (Type == TW_FLOAT32) {
    for (size_t v = 0; v < Vectors; ++v) {
      if constexpr (Packed) note(totals[v]);
      put<Stream>(hn::BitCast(Words(), totals[v]), target + (v * kVectorBytes));
    }
  } else if constexpr (Vectors == 1) {
    const auto bits = narrow<Type>(totals[0]);
    note(hn::ZeroExtendVector(hn::Twice<Halves>(), bits));
    hn::StoreU(bits, Halves(), reinterpret_cast<uint16_t*>(target));
  } else {
    for (size_t v = 0; v < Vectors; v += 2) {
      const auto pair =
          hn::Combine(hn::Twice<Halves>(), narrow<Type>(totals[v + 1]), narrow<Type>(totals[v]));
      note(pair);
      put<Stream>(hn::BitCast(Words(), pair), target + (v / 2 * kVectorBytes));
    }
  }
}

// With `Packed`, it also reports a float32 result that is not finite.
template <tw_dtype Type, bool Stream, bool Packed>
bool sum_row(char* target, const tw_term* terms, size_t count, size_t elements,
             const SumHints& hints) {
  Short peak = hn::Zero(Shorts());
  const size_t whole = elements / kBlockElements * kBlockElements;
  // From here on the prefetches would leave these rows, so they turn to the next ones, if known.
  const size_t turn =
      whole - (hints.next_count == 0 ? 0 : std::min(whole, kPrefetchBytes / width(Type)));
  size_t index = 0;
  for (; index < turn; index += kBlockElements) {
    sum_block<Type, kBlockVectors, Stream, Packed>(target, terms, count, elements, index, peak);
  }
  for (; index < whole; index += kBlockElements) {
    for (const tw_term& term : std::span(hints.next, hints.next_count)) {
      prefetch<Type, kBlockVectors>(static_cast<const char*>(term.row) +
                                    ((index - turn) * width(Type)));
    }
    sum_block<Type, kBlockVectors, Stream, Packed, false>(target, terms, count, elements, index,
                                                          peak);
  }
  // The last vector overlaps the one before, unless it might then span two groups.
  for (; index + (Packed ? kLanes : 1) <= elements; index += kLanes) {
    sum_block<Type, 1, false, Packed>(target, terms, count, elements,
                                      std::min(index, elements - kLanes), peak);
  }
  bool overflow = false;
  for (; Packed && index < elements; ++index) {
    overflow |= SerialOps::sum_element<true>(target, Type, terms, count, index, elements);
  }
  const Short infinity = hn::Set(Shorts(), Type == TW_FLOAT16 ? 0x7C00 : 0x7F80);
  return overflow || !hn::AllTrue(Shorts(), hn::Lt(peak, infinity));
}

template <tw_dtype Type, bool Packed>
bool sum_as(void* target, const tw_term* terms, size_t count, size_t elements,
            const SumHints& hints) {
  auto* bytes = static_cast<char*>(target);
  return hints.stream && reinterpret_cast<uintptr_t>(target) % kLineBytes == 0
             ? sum_row<Type, true, Packed>(bytes, terms, count, elements, hints)
             : sum_row<Type, false, Packed>(bytes, terms, count, elements, hints);
}

template <bool Packed>
bool sum_into(void* target, tw_dtype dtype, const tw_term* terms, size_t count, size_t elements,
              const SumHints& hints) {
  if (dtype == TW_FLOAT16) return sum_as<TW_FLOAT16, Packed>(target, terms, count, elements, hints);
  if (dtype == TW_BFLOAT16)
    return sum_as<TW_BFLOAT16, Packed>(target, terms, count, elements, hints);
  return sum_as<TW_FLOAT32, Packed>(target, terms, count, elements, hints);
}

// Whether kFloat8Gain makes a finite factor of this term infinite.
bool gain_overflows(const tw_term& term, size_t elements) {
  if (!kernels::has_float8(term.dtype)) return false;
  for (size_t group = 0; group < kernels::scale_count(term.dtype, elements); ++group) {
    const float factor = kernels::packing::factor(term, elements, group * kernels::kGroupElements);
    if (std::isfinite(factor) && std::isinf(factor * kFloat8Gain)) return true;
  }
  return false;
}

HWY_NOINLINE bool sum_packed(void* target, tw_dtype dtype, const tw_term* terms, size_t count,
                             size_t elements, const SumHints& hints) {
  if (!sum_into<true>(target, dtype, terms, count, elements, hints)) return false;
  const auto spoilt = [elements](const tw_term& term) { return gain_overflows(term, elements); };
  if (std::none_of(terms, terms + count, spoilt)) return dtype != TW_FLOAT32;
  hwy::FlushStream();
  return SerialOps::sum(target, dtype, terms, count, elements, {});
}

bool sum_rows(void* target, tw_dtype dtype, const tw_term* terms, size_t count, size_t elements,
              const SumHints& hints) {
  if (count == 0) {
    std::memset(target, 0, elements * width(dtype));
    return false;
  }
  if (elements < kLanes) return SerialOps::sum(target, dtype, terms, count, elements, {});
  for (const tw_term& term : std::span(terms, count)) {
    if (kernels::is_packed(term.dtype))
      return sum_packed(target, dtype, terms, count, elements, hints);
  }
  return sum_into<false>(target, dtype, terms, count, elements, hints);
}

// Streams the whole lines of `target`. Its ragged ends share lines with other rows, so are cached.
template <bool Last>
void stream_row(char* target, const char* source, size_t bytes) {
  const size_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(target) % kLineBytes);
  const size_t end = head + ((bytes - head) / kLineBytes * kLineBytes);
  if (head != 0) std::memcpy(target, source, head);
  for (size_t offset = head; offset < end; offset += kVectorBytes) {
    if constexpr (Last) hwy::Prefetch(source + bytes + offset);  // Most likely the next row.
    put<true>(hn::LoadU(Words(), reinterpret_cast<const uint32_t*>(source + offset)),
              target + offset);
  }
  if (end != bytes) std::memcpy(target + end, source + end, bytes - end);
}

void stream_rows(void* const* targets, size_t count, const void* source, size_t bytes) {
  for (size_t i = 0; i < count; ++i) {
    (i + 1 == count ? stream_row<true> : stream_row<false>)(static_cast<char*>(targets[i]),
                                                            static_cast<const char*>(source),
                                                            bytes);
  }
}

const char* name() {
  if constexpr (HWY_ARCH_ARM_A64 != 0) return "neon";
  return kLanes == 16 ? "avx512" : "avx2";
}

#else

bool sum_rows(void* target, tw_dtype dtype, const tw_term* terms, size_t count, size_t elements,
              const SumHints& /*hints*/) {
  return SerialOps::sum(target, dtype, terms, count, elements, {});
}

void stream_rows(void* const* targets, size_t count, const void* source, size_t bytes) {
  SerialOps::fan_out(targets, count, source, bytes);
}

const char* name() { return "scalar"; }

#endif

}  // namespace
}  // namespace tilewire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tilewire::cpu {

HWY_EXPORT(sum_rows);
HWY_EXPORT(stream_rows);
HWY_EXPORT(name);

bool outgrows_cache(size_t batch_bytes) {
  static const size_t kShare = [] {
    const machine::Cache cache = machine::last_level_cache();
    // The rest is for what the experts write: cached rows that evict it slow combine down.
    return cache.bytes / cache.cores * 2 / 3;
  }();
  return batch_bytes > kShare;
}

void fan_out(void* const* targets, size_t count, const void* source, size_t bytes, bool stream) {
  if (stream) {
    HWY_DYNAMIC_DISPATCH(stream_rows)(targets, count, source, bytes);
  } else {
    kernels::SerialOps::fan_out(targets, count, source, bytes);
  }
}

bool sum(void* target, tw_dtype dtype, const tw_term* terms, size_t count, size_t elements,
         const SumHints& hints) {
  return HWY_DYNAMIC_DISPATCH(sum_rows)(target, dtype, terms, count, elements, hints);
}

void drain_streams() { hwy::FlushStream(); }

const char* instruction_set() { return HWY_DYNAMIC_DISPATCH(name)(); }

}  // namespace tilewire::cpu
#endif
