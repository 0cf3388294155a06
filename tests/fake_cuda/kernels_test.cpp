// The kernels' own source, on emulated warps, against the reference.
#include <gtest/gtest.h>

#include "fake_cuda/play.hpp"

namespace tilewire::test {
namespace {

const Rig kThreeRanks{.gpus = {0, 1, 2}, .machine = {.sms = 4}};

void play(Gpu& gpu, const Round& round, const Style& style) {
  expect_correct(gpu, ExpertParallel(gpu.comm, round.layer.options()), round, style);
}

// Each takes another branch of the workers, or more turns than a warp has lanes.
TEST(EmulatedKernels, MatchTheReferenceOnEveryPath) {
  run_on_gpus(kThreeRanks, [](Gpu& gpu) {
    const Layer layers[] = {{3, 1, 1, TW_FLOAT16},          {12, 4104, 2, TW_FLOAT16},
                            {12, 1100, 4, TW_FLOAT32},      {64, 2056, 6, TW_BFLOAT16},
                            {300, 264, 11, TW_FLOAT16},     {1025, 40, 35, TW_BFLOAT16},
                            {12, 301, 5, TW_FLOAT16, true}, {5000, 8, 3, TW_FLOAT32, true}};
    for (int number = 0; const Layer& layer : layers) {
      for (int turn = 0; turn < kPaths; turn += full() ? 1 : 3) {
        play(gpu, Round(layer, ++number, {5, 0, 3}), path(turn));
      }
    }
  });
}

TEST(EmulatedKernels, TakeMoreOrdersThanTheQueueHolds) {
  run_on_gpus({.gpus = {0, 1}, .machine = {.sms = 2}}, [](Gpu& gpu) {
    for (const int turn : {0, 1}) play(gpu, Round({.top_k = 5}, turn, gpu.size, 99), path(turn));
  });
}

TEST(EmulatedKernels, TakeEveryLayoutAndTypeOfIdsAndWeights) {
  run_on_gpus({.gpus = {0, 1}, .machine = {.sms = 2}}, [](Gpu& gpu) {
    constexpr std::array kWeightTypes{TW_FLOAT16, TW_BFLOAT16, TW_FLOAT32, TW_FLOAT64};
    for (int number = 0; const Layout layout : kLayouts) {
      Round round({.hidden = 72}, ++number, gpu.size, 3);
      round.batches[0][1].ids = {-1, -1};
      round.batches[1][0].ids = {4, 4};
      play(gpu, round,
           {path(number).places, kWeights[number % 4], kWeightTypes[number % 4],
            number % 2 == 0 ? TW_INT32 : TW_INT64, layout});
    }
  });
}

TEST(EmulatedKernels, WidenAPartialSumThatOverflows) {
  run_on_gpus(kThreeRanks, [](Gpu& gpu) {
    Round round({3, 272, 4, TW_FLOAT16}, 0, gpu.size, 2);
    round.route([](const Token& /*token*/, int64_t slot) { return slot / 2; });
    round.answer_value = [](const Token& /*token*/, int64_t slot, int64_t col) {
      if (col != 270) return 1.0;
      return slot < 2 ? 60000.0 : -60000.0;
    };
    play(gpu, round, {.places = {Place::kPrivate}, .weights = Weights::kNowhere});
  });
}

}  // namespace
}  // namespace tilewire::test
