// A GPU lane's arithmetic, run on the host, has the bits of the CPU's row sums.
#include "tilewire/cuda/vectors.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "support/floats.hpp"

namespace tilewire::test {
namespace {

using cuda::Vector;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

uint64_t element_of(const Vector& vector, size_t index, tw_dtype dtype) {
  if (dtype == TW_FLOAT32) return vector.words[index];
  return (vector.words[index / 2] >> (16 * (index % 2))) & 0xFFFF;
}

// With `bits` at `index`, and `rest` elsewhere.
Vector vector_of(uint32_t bits, size_t index, uint32_t rest, tw_dtype dtype) {
  const size_t bytes = tw_dtype_size(dtype);
  Vector vector{};
  for (size_t at = 0; at < sizeof(vector); at += bytes) {
    std::memcpy(reinterpret_cast<char*>(&vector) + at, at == index * bytes ? &bits : &rest, bytes);
  }
  return vector;
}

struct Term {
  float weight;
  Vector vector;
};

// The payloads of NaNs may differ.
template <tw_dtype Type>
testing::AssertionResult agree(const std::vector<Term>& terms) {
  cuda::VectorSum<Type> sum;
  std::vector<tw_term> listed;
  for (const Term& term : terms) {
    sum.add(term.weight, term.vector);
    listed.push_back({.row = &term.vector, .weight = term.weight, .dtype = Type});
  }
  const Vector lane = sum.rounded();
  Vector cpu{};
  const size_t elements = sizeof(Vector) / tw_dtype_size(Type);
  const int overflow =
      tw_rows_sum(&cpu, Type, listed.data(), listed.size(), elements, 0, nullptr, 0);
  for (size_t i = 0; i < elements; ++i) {
    const uint64_t got = element_of(lane, i, Type);
    const uint64_t wanted = element_of(cpu, i, Type);
    if (got == wanted || (std::isnan(decode(got, Type)) && std::isnan(decode(wanted, Type))))
      continue;
    return testing::AssertionFailure() << "element " << i << " is " << got << ", not " << wanted;
  }
  if (cuda::VectorSum<Type>::overflows(lane) == (overflow != 0)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the CPU's overflow flag is " << overflow;
}

// One odd element a vector, in each place in turn, so that the flag is that element's alone.
template <tw_dtype Type>
void sweep_patterns() {
  const auto one = static_cast<uint32_t>(encode(1, Type));
  const size_t elements = sizeof(Vector) / tw_dtype_size(Type);
  for (uint32_t pattern = 0; pattern <= UINT16_MAX; ++pattern) {
    const uint32_t bits = Type == TW_FLOAT32 ? pattern * 0x10001 : pattern;
    const Vector vector = vector_of(bits, (pattern + (pattern >> 8)) % elements, one, Type);
    const Vector other = vector_of(0, elements, bits * 40503, Type);
    ASSERT_TRUE(agree<Type>({{1, vector}})) << bits;
    ASSERT_TRUE(agree<Type>({{1.5, vector}})) << bits;  // Half of these are ties.
    ASSERT_TRUE(agree<Type>({{0.3F, vector}, {-0.7F, other}, {1e-3F, vector}})) << bits;
  }
}

template <tw_dtype Type>
void cross_special_values() {
  std::vector<Vector> vectors;
  // The largest value and half of its last place sum to the least that overflows.
  const double half_place = std::ldexp(epsilon(Type), std::ilogb(largest(Type)) - 1);
  for (const double value : {0.0, tiniest(Type), 1.0, half_place, largest(Type),
                             std::numeric_limits<double>::infinity(), std::nan("")}) {
    for (const double sign : {1, -1}) {
      const auto bits = static_cast<uint32_t>(encode(sign * value, Type));
      vectors.push_back(vector_of(bits, 0, bits, Type));
    }
  }
  for (const float weight : {0.0F, -0.0F, 1e-42F, 0.5F, 0.999F, 1.0F, -1.0F, 3e38F, kInfinity}) {
    for (const Vector& first : vectors) {
      ASSERT_TRUE(agree<Type>({{weight, first}})) << weight << " * " << first.words[0];
      for (const Vector& second : vectors) {
        ASSERT_TRUE(agree<Type>({{1, first}, {weight, second}}))
            << first.words[0] << " + " << weight << " * " << second.words[0];
      }
    }
  }
}

TEST(GpuVectorSum, HasTheCpusBitsAndFlagForEvery16BitPattern) {
  sweep_patterns<TW_FLOAT16>();
  sweep_patterns<TW_BFLOAT16>();
  sweep_patterns<TW_FLOAT32>();
}

TEST(GpuVectorSum, HasTheCpusBitsAndFlagForZerosSubnormalsInfinitiesAndNans) {
  cross_special_values<TW_FLOAT16>();
  cross_special_values<TW_BFLOAT16>();
  cross_special_values<TW_FLOAT32>();
}

}  // namespace
}  // namespace tilewire::test
