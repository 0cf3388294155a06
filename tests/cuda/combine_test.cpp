// The ways of calling combine, and when they must give the same bits.
#include <deque>

#include "cuda/exchange.hpp"

namespace tilewire::test {
namespace {

using GpuCombine = OnGpu;

// Rows that 16-byte accesses cannot cover, and rows that they can.
constexpr std::array kHiddens{67, 72};

TEST_F(GpuCombine, TakesWeightsAndIdsOfAnyTypeAtEitherCallOrNone) {
  run_threads({1, 3}, [](Gpu& gpu) {
    int number = 0;
    for (const Weights weights : kWeights) {
      for (const tw_dtype weight_type : kFloatTypes) {
        for (const tw_dtype dtype : kRowTypes) {
          const Round round({.hidden = 72, .top_k = 4, .dtype = dtype}, ++number, gpu.size, 5);
          expect_correct_on_both_layers(
              gpu, round, {path(3).places, weights, weight_type, number % 2 ? TW_INT32 : TW_INT64});
        }
      }
    }
  });
}

TEST_F(GpuCombine, TakesStridedReversedAndUnalignedMatrices) {
  run_threads({1, 3}, [](Gpu& gpu) {
    int number = 0;
    for (const Layout layout : kLayouts) {
      for (const tw_dtype dtype : kRowTypes) {
        for (const int hidden : kHiddens) {
          const Round round({.hidden = hidden, .top_k = 3, .dtype = dtype}, ++number, gpu.size, 7);
          const uint64_t choice = noise(number);
          expect_correct_on_both_layers(
              gpu, round,
              {path(gpu.size == 1 ? number / 2 : 3).places, kWeights[choice % 2],
               kFloatTypes[choice / 2 % 4], choice / 8 % 2 ? TW_INT32 : TW_INT64, layout});
        }
      }
    }
    // Each rank may choose for itself.
    for (number = 0; number < 16; ++number) {
      const uint64_t choice = noise(number, gpu.rank);
      expect_correct_on_both_layers(
          gpu, Round({.hidden = 72, .top_k = 4}, number, gpu.size, 5),
          {path(number).places, kWeights[choice % 4], kFloatTypes[choice / 4 % 4],
           choice / 16 % 2 ? TW_INT32 : TW_INT64, kLayouts[choice / 32 % kLayouts.size()]});
    }
  });
}

TEST_F(GpuCombine, TakesInputsThatRepeatOneRowByAZeroStride) {
  run_threads({3}, [](Gpu& gpu) {
    struct Values {
      float row[3] = {1, 2, 3};
      int64_t ids[2] = {0, 1};
      double weight = 0.25;
      float answer = 8;
      std::array<float, 6> out{};
    } values;
    const DeviceBytes block = gpu.allocate(sizeof(values));
    auto* on_gpu = reinterpret_cast<Values*>(block.get());
    gpu.upload(on_gpu, &values, sizeof(values));
    const auto sums = [&] {
      gpu.download(&values.out, &on_gpu->out, sizeof(values.out));
      return values.out;
    };
    const tw_matrix out = tw_matrix_of(&on_gpu->out, TW_FLOAT32, 2, 3);

    for (const int64_t cap : kCaps) {
      SCOPED_TRACE(testing::Message() << "max_tokens " << cap);
      const ExpertParallel ep(gpu.comm, Layer{2, 3, 2, TW_FLOAT32, false, cap}.options());
      const Dispatched d =
          ep.dispatch({on_gpu->row, TW_FLOAT32, 2, 3, 0, 4}, {on_gpu->ids, TW_INT64, 2, 2, 0, 8},
                      tw_matrix{&on_gpu->weight, TW_FLOAT64, 2, 2, 0, 0});
      ep.combine(d.rows, d, out);
      EXPECT_EQ(sums(), (std::array<float, 6>{0.5, 1, 1.5, 0.5, 1, 1.5}));
      ep.combine({&on_gpu->answer, TW_FLOAT32, d.rows.rows, 3, 0, 0}, d, out);
      EXPECT_EQ(sums(), (std::array<float, 6>{4, 4, 4, 4, 4, 4}));
    }
  });
}

TEST_F(GpuCombine, TakesOpenDispatchesInAnotherOrderAndAPlanAgain) {
  run_threads(kAllSizes, [](Gpu& gpu) {
    const Layer layers[] = {{}, {5, 33, 3, TW_FLOAT32, false, 40}};
    const ExpertParallel eps[] = {{gpu.comm, layers[0].options()}, {gpu.comm, layers[1].options()}};
    std::deque<GpuExchange> open;
    for (int number = 0; number < 8; ++number) {
      const Round round(layers[number % 2], number, gpu.size, 3 + 5 * number);
      open.emplace_back(gpu, eps[number % 2], round, path(number / 2)).dispatch();
    }
    for (const int number : {5, 7, 0, 2, 6, 1, 4, 3}) open[number].combine();

    // These four do not answer over their rows, and so need them no more.
    for (int number = 0; number < 4; ++number) {
      GpuExchange& exchange = open[number];
      exchange.dispatched.buffer.reset();
      expect_usable(gpu, number);
      // Other weights, NaN by now, must not replace those that the plan keeps.
      exchange.answer();
      eps[number % 2].combine(exchange.y(), exchange.dispatched, exchange.out.matrix(),
                              exchange.weights.matrix());
      exchange.combine();
    }
  });
}

// The reference leaves the rounding of partial sums open, and the CPU does not.
TEST_F(GpuCombine, GivesTheBitsOfTheCpu) {
  run_threads({2, 3, 8}, [](Gpu& gpu) {
    const Comm cpu = gpu.self.join_another();
    for (const tw_dtype dtype : kRowTypes) {
      for (int turn = 0; turn < kPaths; ++turn) {
        const Round round({.hidden = kHiddens[turn / 3], .top_k = 6, .dtype = dtype}, turn,
                          gpu.size, 8);
        const std::vector<Row> expected = expect_correct(cpu, round, path(turn));
        for (const Round& each : {round, capped(round)}) {
          EXPECT_TRUE(expect_correct(gpu, each, path(turn)) == expected)
              << tw_dtype_name(dtype) << ", path " << turn << ", max_tokens "
              << each.layer.max_tokens;
        }
      }
    }
  });
}

// With `invariant`, the reference accepts only the sum in slot order, to the bit.
TEST_F(GpuCombine, WithInvariantSumsInSlotOrderWhereverTheAnswersAre) {
  run_threads(kAllSizes, [](Gpu& gpu) {
    for (const tw_dtype dtype : kRowTypes) {
      const Layer layer{.hidden = 72, .top_k = 6, .dtype = dtype, .invariant = true};
      expect_correct_on_all_paths(gpu, Round(layer, dtype, gpu.size, 8));
    }
    const Layer wide{.hidden = 5120, .top_k = 6, .invariant = true};
    expect_correct_on_both_layers(gpu, Round(wide, 0, gpu.size, 128 / gpu.size), path(1));
  });
}

}  // namespace
}  // namespace tilewire::test
