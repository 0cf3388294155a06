// When the same inputs must give the same bits.
#include <algorithm>
#include <thread>

#include "support/support.hpp"

namespace tilewire::test {
namespace {

using Determinism = RankCounts;
FOR_RANK_COUNTS(Determinism, 2, 3, 8);

const Layer kDeep{.top_k = 6};

TEST_P(Determinism, HoldsWhicheverRankIsLate) {
  run_ranks(GetParam(), [](Rank& self) {
    const Round round(kDeep, 0, self.size, 8);
    for (int turn = 0; turn < kPaths; ++turn) {
      const ExpertParallel ep(self.comm, kDeep.options());
      const std::vector<Row> first = expect_correct(self.comm, ep, round, path(turn));
      for (int run = 0; run < repeats(15, 100); ++run) {
        Exchange exchange(self.comm, ep, round, path(turn));
        std::this_thread::sleep_for(noise(self.rank, run, 0) % 2000 * 1us);
        exchange.dispatch();
        std::this_thread::sleep_for(noise(self.rank, run, 1) % 2000 * 1us);
        ASSERT_TRUE(exchange.combine() == first) << "path " << turn << ", run " << run;
      }
    }
  });
}

TEST_P(Determinism, HoldsWhenTheSameTokensAreInALargerBatch) {
  run_ranks(GetParam(), [](Rank& self) {
    const Round small(kDeep, 0, self.size, 8);
    Round large(kDeep, 1, self.size, 2400 / self.size);
    constexpr int kAt = 211;
    for (int rank = 0; rank < self.size; ++rank) {
      std::ranges::copy(small.batches[rank], large.batches[rank].begin() + kAt);
    }
    for (int turn = 0; turn < kPaths; ++turn) {
      const std::vector<Row> alone = expect_correct(self.comm, small, path(turn));
      const std::vector<Row> among = expect_correct(self.comm, large, path(turn));
      EXPECT_TRUE(std::equal(alone.begin(), alone.end(), among.begin() + kAt)) << "path " << turn;
    }
  });
}

TEST_P(Determinism, WithInvariantHoldsAcrossRankCountsPlacementsAndBuffers) {
  run_ranks(GetParam(), [](Rank& self) {
    const Comm alone = self.comm.split(self.rank);
    for (const tw_dtype dtype : kRowTypes) {
      Round round({.top_k = 6, .dtype = dtype, .invariant = true}, dtype, self.size, 8);
      Round mine = round;
      mine.batches = {round.batches[self.rank]};
      const std::vector<Row> expected = expect_correct(alone, mine);

      for (int turn = 0; turn < 2 * kPaths; ++turn) {
        const Style style{path(turn).places, kWeights[turn / kPaths]};
        EXPECT_TRUE(expect_correct(self.comm, round, style) == expected) << "turn " << turn;
        round.layer.placement.resize(round.layer.experts);
        for (int expert = 0; expert < round.layer.experts; ++expert) {
          round.layer.placement[expert] = static_cast<int32_t>(noise(turn, expert) % self.size);
        }
      }
    }
  });
}

}  // namespace
}  // namespace tilewire::test
