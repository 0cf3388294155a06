// Dispatch and combine on simulated cores.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "support/exchange.hpp"
#include "support/expect.hpp"
#include "support/sim.hpp"

namespace tilewire::test {
namespace {

class SimulatedMoe : public RankCounts {};
FOR_RANK_COUNTS(SimulatedMoe, 1, 2, 3, 8);

TEST_P(SimulatedMoe, MatchesTheReferenceOnEveryPathAndSeed) {
  for (int seed = 0; seed < (full() ? 100 : 4); ++seed) {
    const Environment relay{{"TILEWIRE_RELAY", seed % 2 == 0 ? "never" : "always"}};
    run_ranks(GetParam(), on_sim(seed, relay), [seed](Rank& self) {
      EXPECT_STREQ(self.comm.info().device, "sim");
      std::vector<int64_t> tokens(self.size, 9);
      tokens[seed % self.size] = seed % 3;
      const Layer layer{.hidden = 67, .top_k = 3, .invariant = seed % 4 == 3};
      expect_correct_on_all_paths(self.comm, Round(layer, seed, tokens));
      EXPECT_TRUE(self.comm.sim_info().replays);
    });
  }
}

TEST(SimulatedCores, FiveHundredAndTwelveShareARound) {
  run_ranks(8, on_sim(1, {{"TILEWIRE_SIM_CORES", "64"}}), [](Rank& self) {
    expect_correct(self.comm, Round({.hidden = 16}, 0, self.size, 70), path(3));
  });
}

TEST(SimulatedCores, AsManyAsAGpuHasBlocksShareARound) {
  run_ranks(2, on_sim(2, {{"TILEWIRE_SIM_CORES", "264"}}), [](Rank& self) {
    expect_correct(self.comm, Round({.hidden = 8}, 0, {300, 7}), path(3));
  });
}

TEST(SimulatedCores, ABadIdThatTheLastCoreFindsFailsEveryRankAndBreaksNothing) {
  run_ranks(3, on_sim(0, {{"TILEWIRE_SIM_CORES", "4"}}), [](Rank& self) {
    Round round({}, 0, self.size);
    round.batches[1].back().ids[0] = 12;
    const ExpertParallel ep(self.comm, round.layer.options());
    EXPECT_FAILS(Exchange(self.comm, ep, round).call_dispatch(), TW_INVALID_ARGUMENT, "token 31");
    expect_usable(self.comm);
  });
}

// The caller does all that it may: it reuses its answers' memory as soon as combine returns.
Scenario rounds(const Layer& layer, int64_t tokens, const Style& style,
                const char* relay = "never") {
  const auto body = [=](Rank& self) {
    const ExpertParallel ep(self.comm, layer.options());
    for (int number = 0; number < 3; ++number) {
      Exchange exchange(self.comm, ep, Round(layer, number, self.size, tokens), style);
      exchange.dispatch().call_combine();
      std::memset(exchange.y.data, 0, exchange.y.rows * exchange.y.row_stride);
      exchange.check_sums();
    }
  };
  return {2, body, {{"TILEWIRE_SIM_CORES", "2"}, {"TILEWIRE_RELAY", relay}}};
}

TEST(Guards, DispatchAndCombineFailWithoutAnyOneOfThem) {
  const Layer small{.hidden = 32};
  const Style staged{.places = {Place::kPrivate}};
  // A barrier shows only in what it orders.
  const auto barriers = [](Rank& self) {
    const Window window = self.comm.window(sizeof(int));
    for (int number = 1; number < 4; ++number) {
      window.put(1 - self.rank, 0, &number, sizeof(number));
      self.comm.barrier();
      ASSERT_EQ(*window.data<int>(), number);
      self.comm.barrier();
    }
  };
  const std::set<std::string> guards = expect_every_guard_matters(
      {rounds(small, 8, staged),
       rounds(small, 8, {.weights = Weights::kAtCombine}, "always"),
       rounds(small, 8, {.places = {Place::kPrivate}, .weights = Weights::kAtCombine}),
       {2, barriers}},
      {"answers.hpp", "combine.hpp", "dispatch.hpp", "exchange.hpp", "gather.hpp", "link.hpp",
       "placement.hpp"});
  for (const char* kind : {"write_back@", "invalidate@", "drain@", "wait@"}) {
    EXPECT_TRUE(
        std::ranges::any_of(guards, [kind](auto& guard) { return guard.starts_with(kind); }));
  }
}

}  // namespace
}  // namespace tilewire::test
