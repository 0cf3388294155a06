// What the row operations share. Highway includes this once for each instruction set.
#if defined(TILEWIRE_VECTORS_INL_) == defined(HWY_TARGET_TOGGLE)
#ifdef TILEWIRE_VECTORS_INL_
#undef TILEWIRE_VECTORS_INL_
#else
#define TILEWIRE_VECTORS_INL_
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "tilewire/kernels/core.hpp"

// Other targets lack a fused multiply-add or exact float16 conversions, and would give other bits.
#undef TILEWIRE_VECTORS
#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || (HWY_ARCH_ARM_A64 && HWY_TARGET < HWY_EMU128)
#define TILEWIRE_VECTORS

HWY_BEFORE_NAMESPACE();
namespace tilewire::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
using Halves = hn::Rebind<uint16_t, Floats>;
using Float16s = hn::Rebind<hwy::float16_t, Floats>;
using Ints = hn::RebindToSigned<Floats>;
using Shorts = hn::Repartition<int16_t, Floats>;
using Short = hn::Vec<Shorts>;
using Float = hn::Vec<Floats>;
using Word = hn::Vec<Words>;

inline constexpr size_t kLanes = hn::MaxLanes(Floats());
inline constexpr size_t kVectorBytes = kLanes * sizeof(float);
inline constexpr size_t kLineBytes = kernels::kLineBytes;

constexpr size_t width(tw_dtype dtype) { return tw_dtype_size(dtype); }

template <class Bits>
HWY_INLINE Float widen(Bits float16s) {
  return hn::PromoteTo(Floats(), hn::BitCast(Float16s(), float16s));
}

template <tw_dtype Type>
HWY_INLINE Float load(const char* source) {
  if constexpr (Type == TW_FLOAT32) {
    return hn::LoadU(Floats(), reinterpret_cast<const float*>(source));
  } else {
    const auto bits = hn::LoadU(Halves(), reinterpret_cast<const uint16_t*>(source));
    if constexpr (Type == TW_FLOAT16) {
      return widen(bits);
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

}  // namespace tilewire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
#endif
