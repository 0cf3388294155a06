#include "devices/cpu/rows.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/machine.hpp"
#include "tilewire/kernels/floats.hpp"
#include "tilewire/kernels/serial_ops.hpp"

// Highway compiles the rest of this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "devices/cpu/rows.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tilewire::cpu::HWY_NAMESPACE {
namespace {

using kernels::SerialOps;

// Other targets lack a fused multiply-add or exact float16 conversions, and would give other bits.
#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || (HWY_ARCH_ARM_A64 && HWY_TARGET < HWY_EMU128)

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
using Halves = hn::Rebind<uint16_t, Floats>;
using Float16s = hn::Rebind<hwy::float16_t, Floats>;
using Float = hn::Vec<Floats>;
using Word = hn::Vec<Words>;

constexpr size_t kLanes = hn::MaxLanes(Floats());
constexpr size_t kVectorBytes = kLanes * sizeof(float);
constexpr size_t kLineBytes = kernels::kLineBytes;

// Vectors summed at once: enough to hide the latency of the multiply-add, and to fit in registers.
constexpr size_t kBlockVectors = 8;
constexpr size_t kBlockElements = kBlockVectors * kLanes;

// A sum reads more rows at once than the hardware's prefetchers follow.
constexpr size_t kPrefetchBytes = 1024;

constexpr size_t width(tw_dtype dtype) { return tw_dtype_size(dtype); }

template <tw_dtype Type>
HWY_INLINE Float load(const char* source) {
  if constexpr (Type == TW_FLOAT32) {
    return hn::LoadU(Floats(), reinterpret_cast<const float*>(source));
  } else {
    const auto bits = hn::LoadU(Halves(), reinterpret_cast<const uint16_t*>(source));
    if constexpr (Type == TW_FLOAT16) {
      return hn::PromoteTo(Floats(), hn::BitCast(Float16s(), bits));
    } else {
      return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), bits)));
    }
  }
}

template <tw_dtype Type>
HWY_INLINE hn::Vec<Halves> narrow(Float value) {
  if constexpr (Type == TW_FLOAT16) {
    return hn::BitCast(Halves(), hn::DemoteTo(Float16s(), value));
  } else {
    // Highway's own conversion truncates in some releases. A NaN is kept from carrying over.
    const Word bits = hn::BitCast(Words(), value);
    const Word odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
    const Word rounded = hn::Add(bits, hn::Add(odd, hn::Set(Words(), 0x7FFF)));
    const Word kept = hn::IfThenElse(hn::RebindMask(Words(), hn::IsNaN(value)), bits, rounded);
    return hn::TruncateTo(Halves(), hn::ShiftRight<16>(kept));
  }
}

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

// Sums the `Vectors` vectors from element `index` on, and raises `peak` to their magnitudes.
// `Ahead` prefetches further along the same rows.
template <tw_dtype Type, size_t Vectors, bool Stream, bool Ahead = true>
HWY_INLINE void sum_block(char* target, const tw_term* terms, size_t count, size_t index,
                          Word& peak) {
  Float totals[Vectors];
  for (Float& total : totals) total = hn::Set(Floats(), -0.0F);
  for (const tw_term* term = terms; term != terms + count; ++term) {
    if (HWY_LIKELY(term->dtype == Type)) {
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
  if constexpr (Type == TW_FLOAT32) {
    for (size_t v = 0; v < Vectors; ++v) {
      put<Stream>(hn::BitCast(Words(), totals[v]), target + (v * kVectorBytes));
    }
  } else {
    for (const Float& total : totals) peak = hn::Max(peak, hn::BitCast(Words(), hn::Abs(total)));
    if constexpr (Vectors == 1) {
      hn::StoreU(narrow<Type>(totals[0]), Halves(), reinterpret_cast<uint16_t*>(target));
    } else {
      for (size_t v = 0; v < Vectors; v += 2) {
        const auto pair =
            hn::Combine(hn::Twice<Halves>(), narrow<Type>(totals[v + 1]), narrow<Type>(totals[v]));
        put<Stream>(hn::BitCast(Words(), pair), target + (v / 2 * kVectorBytes));
      }
    }
  }
}

template <tw_dtype Type, bool Stream>
bool sum_row(char* target, const tw_term* terms, size_t count, size_t elements,
             const SumHints& hints) {
  Word peak = hn::Zero(Words());
  const size_t whole = elements / kBlockElements * kBlockElements;
  // From here on the prefetches would leave these rows, so they turn to the next ones, if known.
  const size_t turn =
      whole - (hints.next_count == 0 ? 0 : std::min(whole, kPrefetchBytes / width(Type)));
  size_t index = 0;
  for (; index < turn; index += kBlockElements) {
    sum_block<Type, kBlockVectors, Stream>(target, terms, count, index, peak);
  }
  for (; index < whole; index += kBlockElements) {
    for (const tw_term& term : std::span(hints.next, hints.next_count)) {
      prefetch<Type, kBlockVectors>(static_cast<const char*>(term.row) +
                                    ((index - turn) * width(Type)));
    }
    sum_block<Type, kBlockVectors, Stream, false>(target, terms, count, index, peak);
  }
  for (; index < elements; index += kLanes) {  // The last vector overlaps the one before.
    sum_block<Type, 1, false>(target, terms, count, std::min(index, elements - kLanes), peak);
  }
  const Word limit = hn::Set(Words(), kernels::overflow_bits(Type));
  return !hn::AllTrue(Words(), hn::Lt(peak, limit));
}

template <tw_dtype Type>
bool sum_as(void* target, const tw_term* terms, size_t count, size_t elements,
            const SumHints& hints) {
  auto* bytes = static_cast<char*>(target);
  return hints.stream && reinterpret_cast<uintptr_t>(target) % kLineBytes == 0
             ? sum_row<Type, true>(bytes, terms, count, elements, hints)
             : sum_row<Type, false>(bytes, terms, count, elements, hints);
}

bool sum_rows(void* target, tw_dtype dtype, const tw_term* terms, size_t count, size_t elements,
              const SumHints& hints) {
  if (count == 0) {
    std::memset(target, 0, elements * width(dtype));
    return false;
  }
  const auto packed = [](const tw_term& term) { return kernels::is_packed(term.dtype); };
  if (elements < kLanes || std::any_of(terms, terms + count, packed))
    return SerialOps::sum(target, dtype, terms, count, elements, {});
  if (dtype == TW_FLOAT16) return sum_as<TW_FLOAT16>(target, terms, count, elements, hints);
  if (dtype == TW_BFLOAT16) return sum_as<TW_BFLOAT16>(target, terms, count, elements, hints);
  return sum_as<TW_FLOAT32>(target, terms, count, elements, hints);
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

void quantize(void* target, tw_dtype packed, const void* source, tw_dtype dtype, size_t elements) {
  kernels::SerialOps::quantize(target, packed, source, dtype, elements);
}

void drain_streams() { hwy::FlushStream(); }

const char* instruction_set() { return HWY_DYNAMIC_DISPATCH(name)(); }

}  // namespace tilewire::cpu
#endif
