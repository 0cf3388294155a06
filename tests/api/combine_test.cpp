// The ways of calling combine: weights, layouts, and the order of open dispatches.
#include <cstring>
#include <deque>

#include "support/support.hpp"

namespace tilewire::test {
namespace {

using Combine = RankCounts;
FOR_RANK_COUNTS(Combine, 1, 2, 3, 8);

constexpr int64_t kOddHidden = 67;

TEST_P(Combine, TakesWeightsOfAnyFloatTypeAtEitherCallOrNone) {
  run_ranks(GetParam(), [](Rank& self) {
    int number = 0;
    for (const Weights weights : kWeights) {
      for (const tw_dtype weight_type : kFloatTypes) {
        for (const tw_dtype dtype : kRowTypes) {
          const Round round({.hidden = kOddHidden, .top_k = 4, .dtype = dtype}, ++number, self.size,
                            5);
          for (int turn = 0; turn < kPaths; ++turn) {
            expect_correct(
                self.comm, round,
                {path(turn).places, weights, weight_type, number % 2 ? TW_INT32 : TW_INT64});
          }
        }
      }
    }
  });
}

TEST_P(Combine, LetsEachRankChooseItsOwnWeightsIdsAndLayout) {
  run_ranks(GetParam(), [](Rank& self) {
    for (int number = 0; number < 64; ++number) {
      const uint64_t choice = noise(number, self.rank);
      expect_correct(
          self.comm, Round({.hidden = kOddHidden, .top_k = 4}, number, self.size, 5),
          {path(number).places, kWeights[choice % 4], kFloatTypes[choice / 4 % 4],
           choice / 16 % 2 ? TW_INT32 : TW_INT64, kLayouts[choice / 32 % kLayouts.size()]});
    }
  });
}

TEST_P(Combine, TakesStridedReversedAndUnalignedMatrices) {
  run_ranks(GetParam(), [](Rank& self) {
    int number = 0;
    for (const Layout layout : kLayouts) {
      SCOPED_TRACE(testing::Message() << "layout " << static_cast<int>(layout));
      for (const tw_dtype dtype : kRowTypes) {
        const Round round({.hidden = kOddHidden, .top_k = 3, .dtype = dtype}, ++number, self.size,
                          7);
        for (int turn = 0; turn < 2 * kPaths; ++turn) {
          expect_correct(
              self.comm, round,
              {path(turn).places, kWeights[turn / kPaths], kFloatTypes[(number + turn) % 4],
               turn % 2 ? TW_INT32 : TW_INT64, layout});
        }
      }
    }
  });
}

TEST_P(Combine, TakesInputsThatRepeatOneRowByAZeroStride) {
  run_ranks(GetParam(), [](Rank& self) {
    const ExpertParallel ep(self.comm, ep_options(2, 3, 2, TW_FLOAT32));
    float row[] = {1, 2, 3};
    int64_t ids[] = {0, 1};
    double weight = 0.25;
    const Dispatched d = ep.dispatch({row, TW_FLOAT32, 2, 3, 0, 4}, {ids, TW_INT64, 2, 2, 0, 8},
                                     tw_matrix{&weight, TW_FLOAT64, 2, 2, 0, 0});
    std::vector<float> out(6);
    const tw_matrix out_matrix = tw_matrix_of(out.data(), TW_FLOAT32, 2, 3);
    ep.combine(d.rows, d, out_matrix);
    EXPECT_EQ(out, (std::vector<float>{0.5, 1, 1.5, 0.5, 1, 1.5}));

    const Buffer shared = self.comm.alloc(sizeof(float));
    float in_private = *shared.data<float>() = 8;
    for (float* answer : {shared.data<float>(), &in_private}) {
      out.assign(6, 0);
      ep.combine({answer, TW_FLOAT32, d.rows.rows, 3, 0, 0}, d, out_matrix);
      EXPECT_EQ(out, std::vector<float>(6, 4));
    }
  });
}

TEST_P(Combine, TakesOpenDispatchesOfSeveralLayersInAnotherOrder) {
  run_ranks(GetParam(), [](Rank& self) {
    const Layer layers[] = {{}, {.experts = 5, .hidden = 33, .top_k = 3, .dtype = TW_FLOAT32}};
    const ExpertParallel eps[] = {{self.comm, layers[0].options()},
                                  {self.comm, layers[1].options()}};
    std::deque<Exchange> open;
    for (int number = 0; number < 8; ++number) {
      const Round round(layers[number % 2], number, self.size, 3 + 5 * number);
      open.emplace_back(self.comm, eps[number % 2], round, path(number / 2)).dispatch();
    }
    for (const int number : {5, 7, 0, 2, 6, 1, 4, 3}) open[number].combine();
  });
}

TEST_P(Combine, UsesOnePlanAgainEvenAfterItsRowsAreFreed) {
  run_ranks(GetParam(), [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    for (const Place place : {Place::kShared, Place::kPrivate}) {
      Exchange exchange(self.comm, ep, Round({}, 1, self.size), {.places = {place}});
      const std::vector<Row> first = exchange.dispatch().combine();
      exchange.dispatched.buffer.reset();
      for (int again = 0; again < 3; ++again) {
        expect_usable(self.comm, again);
        scribble(exchange.out.matrix());
        exchange.answer();
        EXPECT_EQ(exchange.combine(), first);
      }
    }
  });
}

TEST_P(Combine, KeepsTheWeightsOfDispatchWhenOneCallGivesOthers) {
  run_ranks(GetParam(), [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    for (int turn = 0; turn < kPaths; ++turn) {
      Exchange exchange(self.comm, ep, Round({}, turn, self.size), path(turn));
      exchange.dispatch();  // This leaves NaN in `weights`.
      ep.combine(exchange.y, exchange.dispatched, exchange.out.matrix(), exchange.weights.matrix());
      exchange.combine();
    }
  });
}

TEST_P(Combine, TakesAnswersInAWindowOrInAnotherCommunicatorsMemory) {
  run_ranks(GetParam(), [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    const Comm other = self.comm.split(0);
    const Buffer foreign = other.alloc(kMiB);
    const Window window = self.comm.window(kMiB);
    for (void* memory : {foreign.data(), window.data()}) {
      Exchange exchange(self.comm, ep, Round({}, 0, self.size), {.places = {Place::kPrivate}});
      tw_matrix& y = exchange.dispatch().y;
      std::memcpy(memory, y.data, y.rows * y.row_stride);
      y.data = memory;
      exchange.combine();
    }
  });
}

}  // namespace
}  // namespace tilewire::test
