// What one lane computes on 16 bytes of a row. A host compiler accepts it too.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/floats.hpp"

namespace tilewire::cuda {

struct alignas(16) Vector {
  uint32_t words[4];
};

// A weighted sum of Vectors, with the bits of SerialOps::sum.
template <tw_dtype Type>
class VectorSum {
 public:
  TW_FN void add(float weight, const Vector& vector) {
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = vector.words[i];
      if constexpr (Type == TW_FLOAT32) {
        totals_[i] = fmaf(weight, kernels::same_bits<float>(word), totals_[i]);
      } else {
        const float2 pair = unpack(word);
        totals_[2 * i] = fmaf(weight, pair.x, totals_[2 * i]);
        totals_[(2 * i) + 1] = fmaf(weight, pair.y, totals_[(2 * i) + 1]);
      }
    }
  }

  [[nodiscard]] TW_FN Vector rounded() const {
    Vector vector{};
    for (int i = 0; i < 4; ++i) {
      if constexpr (Type == TW_FLOAT32) {
        vector.words[i] = kernels::same_bits<uint32_t>(totals_[i]);
      } else {
        vector.words[i] = pack(totals_[2 * i], totals_[(2 * i) + 1]);
      }
    }
    return vector;
  }

  // Whether a 16-bit element is not finite: its exponent is all ones, and so carries.
  TW_FN static bool overflows(const Vector& vector) {
    if constexpr (Type == TW_FLOAT32) return false;
    constexpr uint32_t kExponents = Type == TW_FLOAT16 ? 0x7C007C00 : 0x7F807F80;
    constexpr uint32_t kOnes = Type == TW_FLOAT16 ? 0x04000400 : 0x00800080;
    uint32_t carries = 0;
    for (const uint32_t word : vector.words) carries |= (word & kExponents) + kOnes;
    return (carries & 0x80008000) != 0;
  }

 private:
  TW_FN static float2 unpack(uint32_t word) {
    const auto low = static_cast<uint16_t>(word);
    const auto high = static_cast<uint16_t>(word >> 16);
    if constexpr (Type == TW_FLOAT16) return __half22float2(__half2_raw{low, high});
    return {kernels::from_bfloat16(low), kernels::from_bfloat16(high)};
  }

  TW_FN static uint32_t pack(float low, float high) {
    if constexpr (Type == TW_FLOAT16) {
      return kernels::same_bits<uint32_t>(__half2_raw(__floats2half2_rn(low, high)));
    }
    return kernels::same_bits<uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
  }

  // Only -0 leaves the sign of a zero addend alone.
  float totals_[8] = {-0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F};
};

}  // namespace tilewire::cuda
