// Which rows arrive where, and what comes back, for every kind of routing and shape.
#include <array>
#include <cmath>

#include "support/support.hpp"

namespace tilewire::test {
namespace {

using Routing = RankCounts;
FOR_RANK_COUNTS(Routing, 1, 2, 3, 8);

// Written out, so that it does not rest on the reference.
TEST(Dispatch, OrdersRowsByExpertThenRankThenTokenThenSlot) {
  run_ranks(2, [](Rank& self) {
    const ExpertParallel ep(self.comm, ep_options(3, 1, 2, TW_FLOAT32));
    const float x[2][3] = {{1, 2, 3}, {10, 20, 30}};
    const int32_t ids[2][6] = {{1, 0, 2, -1, 0, 0}, {0, 2, 2, 1, -1, -1}};
    const float weights[6] = {1, 2, 4, 8, 16, 32};
    const Dispatched d = ep.dispatch(tw_matrix_of(x[self.rank], TW_FLOAT32, 3, 1),
                                     tw_matrix_of(ids[self.rank], TW_INT32, 3, 2),
                                     tw_matrix_of(weights, TW_FLOAT32, 3, 2));

    const std::vector<int64_t> counts[] = {{4, 2}, {3}};
    const std::vector<float> rows[] = {{1, 3, 3, 10, 1, 20}, {2, 10, 20}};
    auto* received = d.buffer.data<float>();
    EXPECT_EQ(std::vector(d.counts, d.counts + ep.local_experts().size()), counts[self.rank]);
    ASSERT_EQ(std::vector(received, received + d.rows.rows), rows[self.rank]);

    // Each answer is its row's number, so the two slots that name one expert show their order.
    for (int row = 0; row < d.rows.rows; ++row)
      received[row] = static_cast<float>(100 * self.rank + row);
    std::vector<float> out(3);
    ep.combine(d.rows, d, tw_matrix_of(out.data(), TW_FLOAT32, 3, 1));
    const std::vector<float> sums[] = {{1 * 4 + 2 * 0, 4 * 100, 16 * 1 + 32 * 2},
                                       {1 * 3 + 2 * 101, 4 * 102 + 8 * 5, 0}};
    EXPECT_EQ(out, sums[self.rank]);
  });
}

TEST_P(Routing, MatchesTheReferenceInEachRowType) {
  run_ranks(GetParam(), [](Rank& self) {
    for (const tw_dtype dtype : kRowTypes) {
      expect_correct_on_all_paths(self.comm, Round({.dtype = dtype}, dtype, self.size));
    }
  });
}

TEST_P(Routing, FollowsAnyPlacement) {
  run_ranks(GetParam(), [](Rank& self) {
    Layer scattered;
    for (int expert = 0; expert < scattered.experts; ++expert) {
      scattered.placement.push_back(static_cast<int32_t>(noise(expert) % self.size));
    }
    expect_correct_on_all_paths(self.comm, Round(scattered, 0, self.size));
    const Layer on_the_last{.placement = std::vector(12, self.size - 1)};
    expect_correct_on_all_paths(self.comm, Round(on_the_last, 1, self.size));
  });
}

TEST_P(Routing, HandlesThousandsOfExperts) {
  run_ranks(GetParam(), [](Rank& self) {
    for (const int experts : {1023, 1024, 1025, 5003, 70001}) {
      Round round({.experts = experts, .hidden = 9, .top_k = 8}, experts, self.size, 200);
      round.batches.back().back().ids = {0, experts - 1, 0, experts - 1, 1, experts - 2, -1, 0};
      expect_correct_on_all_paths(self.comm, round);
    }
  });
}

TEST(Dispatch, HandlesTheMostExpertsAndSlots) {
  run_ranks(2, [](Rank& self) {
    expect_correct(self.comm, Round({.experts = 1 << 20, .hidden = 3}, 0, 2));
    expect_correct_on_all_paths(self.comm, Round({.hidden = 3, .top_k = 4096}, 1, 2, 3));
  });
}

TEST_P(Routing, HandlesRanksWithNoTokensAndRanksWithNoRows) {
  run_ranks(GetParam(), [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    const std::vector<int32_t> owners = Layer{}.owners(self.size);
    for (int number = 0; number < repeats(96, 500); ++number) {
      const int turn = number / 3;
      std::vector<int64_t> tokens(self.size);
      for (int rank = 0; rank < self.size && number % 3 != 1; ++rank) {
        tokens[rank] = std::array{9, 0, 5}[(rank + turn) % 3];
      }
      Round round({}, number, tokens);
      if (number % 3 == 2) {
        round.route([&](const Token& token, int64_t slot) {
          return owners[token.ids[slot]] == turn % self.size ? -1 : token.ids[slot];
        });
      }
      expect_correct(self.comm, ep, round, path(static_cast<int>(noise(number) % kPaths)));
    }
  });
}

TEST_P(Routing, SkipsUnusedSlotsAndCountsRepeatedIdsWithNoStaleNan) {
  run_ranks(GetParam(), [](Rank& self) {
    const Round poison = all_nan({.top_k = 3}, 0, self.size);
    const Round odd = oddly_routed({.top_k = 3}, 1, self.size);
    for (int turn = 0; turn < kPaths; ++turn) {
      expect_correct(self.comm, poison, path(turn));
      expect_correct(self.comm, odd, path(turn));
    }
  });
}

TEST_P(Routing, DropsNoTokenWhenOneExpertGetsThemAll) {
  run_ranks(GetParam(), [](Rank& self) {
    const Layer layer{.max_tokens = 32};
    const ExpertParallel ep(self.comm, layer.options());
    for (int number = 0; number < repeats(48, 200); ++number) {
      Round round(layer, number, self.size);
      round.route([&](const Token&, int64_t) { return number * 5 % layer.experts; });
      expect_correct(self.comm, ep, round, path(number / 12));
    }
  });
}

TEST_P(Routing, TreatsMaxTokensAsNoCap) {
  run_ranks(GetParam(), [](Rank& self) {
    // It need not agree among the ranks, either.
    expect_correct_on_all_paths(self.comm, Round({.max_tokens = self.rank + 1}, 0, self.size, 100));
  });
}

using Shapes = RankCounts;
FOR_RANK_COUNTS(Shapes, 1, 3, 5);

TEST_P(Shapes, MayBeAnySizeWithMoreRanksThanExperts) {
  run_ranks(GetParam(), [](Rank& self) {
    int number = 0;
    for (const int hidden : {1, 7, 130, 7169}) {
      for (const int top_k : {1, 3, 33}) {
        for (const int experts : {2, 7, 257}) {
          const Layer layer{experts, hidden, top_k, kRowTypes[noise(++number) % 3]};
          const int tokens = hidden < 1000 || full() ? 32 : 2;
          expect_correct_on_all_paths(self.comm, Round(layer, number, self.size, tokens));
        }
      }
    }
  });
}

TEST(RowLengths, MayEndAnywhereInAVector) {
  run_ranks(2, [](Rank& self) {
    for (int hidden = 1; hidden <= 140; ++hidden) {
      for (const tw_dtype dtype : kRowTypes) {
        expect_correct_on_all_paths(self.comm,
                                    Round({.hidden = hidden, .dtype = dtype}, hidden, 2, 3));
      }
    }
  });
}

TEST(Device, IsTheOneThatTheseSuitesAreAskedToRunOn) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread
  const char* wanted = std::getenv("TILEWIRE_TEST_SIM") != nullptr ? "sim" : "cpu";
  run_ranks(1, [&](Rank& self) { EXPECT_STREQ(self.comm.info().device, wanted); });
}

}  // namespace
}  // namespace tilewire::test
