// Values at the edges of each float type.
#include <algorithm>
#include <cmath>

#include "cuda/exchange.hpp"

namespace tilewire::test {
namespace {

using GpuFloats = OnGpu;

constexpr double kInfinity = INFINITY;

// The first two slots go to rank 0, and the others to rank 1.
struct Edge {
  std::vector<double> answers;
  std::vector<double> weights;
  double sum;
};

std::vector<Edge> edges_of(tw_dtype dtype) {
  const std::vector<double> ones(4, 1);
  const double step = epsilon(dtype);
  const double tiny = tiniest(dtype);
  const double top = largest(dtype);
  std::vector<Edge> edges{// Ties.
                          {{1, 0, step, 0}, {1, 1, 0.5, 1}, 1},
                          {{1 + step, 0, step, 0}, {1, 1, 0.5, 1}, 1 + 2 * step},
                          {{-1, -step, 0, 0}, {1, 0.5 + 0x1p-7, 1, 1}, -1 - step},
                          {{-1 - step, -step, 0, 0}, {1, 0.5 - 0x1p-7, 1, 1}, -1 - step},
                          {{2 - step, 0, step, 0}, {1, 1, 0.5, 1}, 2},
                          // Subnormals.
                          {{tiny, 2 * tiny, 4 * tiny, tiny}, {1, 1, 1, 2}, 9 * tiny},
                          {{3 * tiny, 0, 0, 0}, {0.5, 1, 1, 1}, 2 * tiny},
                          {{tiny / step, 0, tiny, 0}, {1, 1, -1, 1}, tiny / step - tiny},
                          // The sign of zero.
                          {{-0.0, -0.0, -0.0, -0.0}, {1, 2, 3, 4}, -0.0},
                          {{0, 0, 0, 5}, {-1, -2, -3, -0.0}, -0.0},
                          {{-0.0, -0.0, 0, -0.0}, ones, 0.0},
                          {{-3, 0, 3, 0}, ones, 0.0},
                          // The end of the range.
                          {{top, 0, top, 0}, ones, kInfinity},
                          {{top, 0, top, 0}, {0.5, 1, 0.5, 1}, top},
                          {{kInfinity, 1, -kInfinity, 1}, ones, NAN},
                          {{1, 1, kInfinity, 1}, {1, 1, 0, 1}, NAN}};
  for (int slot = 0; slot < 4; ++slot) {
    for (const double special : {kInfinity, -kInfinity, double{NAN}}) {
      std::vector<double> one_special = ones;
      one_special[slot] = special;
      edges.push_back({one_special, ones, special});
      edges.push_back({ones, one_special, special});
    }
  }
  // Partial sums that overflow their type, of a total that does not.
  if (dtype == TW_FLOAT16) edges.push_back({{60000, 60000, -60000, -59968}, ones, 32});
  if (dtype == TW_BFLOAT16) edges.push_back({{top, 0x1p119, -top, 0}, ones, 0x1p119});
  return edges;
}

// Token t of each rank is edge t.
void expect_sums(Gpu& gpu, const Layer& layer, const std::vector<Edge>& edges) {
  Round round(layer, 0, 2, 0);
  for (uint64_t key = 0; key < edges.size(); ++key) {
    for (auto& batch : round.batches) batch.push_back({key, {0, 0, 1, 1}, edges[key].weights});
  }
  round.answer_value = [&](const Token& token, int64_t slot, int64_t) {
    return edges[token.key].answers[slot];
  };
  for (int turn = 0; turn < kPaths; ++turn) {
    const std::vector<Row> sums = expect_correct(gpu, round, path(turn));
    for (size_t t = 0; t < edges.size(); ++t) {
      EXPECT_TRUE(std::ranges::all_of(
          sums[t], [&](uint64_t bits) { return same(decode(bits, layer.dtype), edges[t].sum); }))
          << "edge " << t << " of " << tw_dtype_name(layer.dtype) << ", path " << turn << ", H "
          << layer.hidden << ", max_tokens " << layer.max_tokens << ": the first column is "
          << decode(sums[t][0], layer.dtype);
    }
  }
}

TEST_F(GpuFloats, TiesSubnormalsZerosInfinityAndNanBehaveAsIeeeSays) {
  run_threads({2}, [](Gpu& gpu) {
    for (const tw_dtype dtype : kRowTypes) {
      for (const int hidden : {128, 131}) {
        for (const int cap : {0, 64}) {
          expect_sums(gpu, {2, hidden, 4, dtype, false, cap}, edges_of(dtype));
        }
      }
    }
  });
}

TEST_F(GpuFloats, EveryBitPatternIsMovedUntouchedAndScaledAsTheReferenceSays) {
  run_threads({2}, [](Gpu& gpu) {
    for (const tw_dtype dtype : kRowTypes) {
      for (const double weight : {1.0, -1.5, 1.0 / 3}) {
        Round round({.experts = 2, .hidden = 1 << 16, .top_k = 1, .dtype = dtype}, 0, 2, 1);
        for (int rank = 0; rank < 2; ++rank) round.batches[rank][0] = {1, {1 - rank}, {weight}};
        round.input_bits = [&](const Token&, int64_t col) -> uint64_t {
          return dtype == TW_FLOAT32 ? col << 16 | (noise(col) & 0xffff) : col;
        };
        round.answer_value = [&](const Token& token, int64_t, int64_t col) {
          return decode(round.input_bits(token, col), dtype);
        };
        // With one addend, a second rounding changes nothing.
        const Row direct = expect_correct(gpu, round, path(0))[0];
        const Row partial = expect_correct(gpu, round, path(1))[0];
        EXPECT_TRUE(std::ranges::equal(
            direct, partial,
            [&](uint64_t a, uint64_t b) { return same(decode(a, dtype), decode(b, dtype)); }))
            << tw_dtype_name(dtype) << ", weight " << weight;
      }
    }
  });
}

TEST_F(GpuFloats, PartialSumsMayOverflowHereAndThereInALargeBatch) {
  run_threads({2}, [](Gpu& gpu) {
    for (const uint64_t one_in : {1, 7}) {
      const uint64_t hidden = one_in == 1 ? 1027 : 1024;
      Round round({2, static_cast<int64_t>(hidden), 4, TW_FLOAT16}, 0, 2, 400);
      round.route([](const Token&, int64_t slot) { return slot / 2; });
      round.answer_value = [&](const Token& token, int64_t slot, int64_t col) -> double {
        if (token.key % one_in == 0 && token.key % hidden == static_cast<uint64_t>(col)) {
          return slot < 2 ? 60000 : -59968;
        }
        return static_cast<double>((token.key + slot + col) % 64);
      };
      expect_correct_on_both_layers(gpu, round,
                                    {.places = {Place::kPrivate}, .weights = Weights::kNowhere});
    }
  });
}

}  // namespace
}  // namespace tilewire::test
