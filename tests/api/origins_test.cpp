// Combine for callers with a dispatch of their own.
#include <algorithm>
#include <numeric>

#include "support/sim.hpp"
#include "support/support.hpp"

namespace tilewire::test {
namespace {

using Origin = std::array<int64_t, 3>;

Array to_array(const std::vector<Origin>& origins, tw_dtype type = TW_INT64,
               Layout layout = Layout::kContiguous) {
  Array array(type, std::ssize(origins), 3, layout);
  for (int64_t row = 0; const Origin& origin : origins) {
    Row bits;
    for (const int64_t value : origin) bits.push_back(encode(static_cast<double>(value), type));
    store_row(array.matrix(), row++, bits);
  }
  return array;
}

// Plays a round with no dispatch, and with the rows in no order at all.
void expect_correct_from_origins(const Rank& self, const ExpertParallel& ep, const Round& round,
                                 const Style& style) {
  std::vector<Route> routes = routes_to(round, self.rank);
  std::ranges::sort(routes, {}, [](const Route& r) { return noise(r.source, r.token, r.slot); });
  Exchange exchange(self.comm, ep, round, style);
  const Array y(round.layer.dtype, std::ssize(routes), round.layer.hidden, style.layout,
                exchange.place(self.rank) == Place::kPrivate ? nullptr : &self.comm);
  std::vector<Origin> origins;
  for (const Route& route : routes) {
    store_row(y.matrix(), std::ssize(origins),
              round.answer(round.batches[route.source][route.token], route.slot));
    origins.push_back({route.source, route.token, route.slot});
  }

  const Array given = to_array(origins, style.id_type, style.layout);
  const bool early = style.weights == Weights::kAtDispatch;
  exchange.dispatched.plan =
      ep.plan(exchange.x.matrix().rows, given.matrix(),
              early ? std::optional(exchange.weights.matrix()) : std::nullopt);
  scribble(given.matrix());
  if (early) scribble(exchange.weights.matrix());
  exchange.y = y.matrix();
  exchange.combine();
}

void play_all_styles(const Rank& self, int turns) {
  for (int turn = 0; turn < turns; ++turn) {
    const Layer layer{.experts = turn % 4 == 3 ? 2 : 12,
                      .hidden = 40,
                      .top_k = 1 + (turn % 5),
                      .dtype = kRowTypes.at(turn % kRowTypes.size()),
                      .invariant = turn % 5 == 4};
    const ExpertParallel ep(self.comm, layer.options());
    Style style = path(turn);
    style.weights = kWeights.at(turn % 3);
    style.weight_type = turn % 2 == 0 ? TW_FLOAT64 : TW_BFLOAT16;
    style.id_type = turn % 3 == 0 ? TW_INT32 : TW_INT64;
    style.layout = kLayouts.at(turn % kLayouts.size());
    std::vector<int64_t> tokens(self.size);
    for (int rank = 0; rank < self.size; ++rank) tokens[rank] = (turn + rank) % 4 * 7;
    expect_correct_from_origins(self, ep, Round(layer, turn, tokens), style);
    expect_correct_from_origins(self, ep, oddly_routed(layer, turn, self.size), style);
  }
}

void expect_bad_origins_refused(const Rank& self) {
  const ExpertParallel ep(self.comm, Layer{}.options());
  // Rank r has r + 1 tokens, and every rank answers token 0 of the next one.
  const auto plan = [&](const Origin& extra, int64_t tokens = 2) {
    std::vector<Origin> origins{{(self.rank + 1) % self.size, 0, 0}};
    if (self.rank == 1) origins.push_back(extra);
    return ep.plan(self.rank == 1 ? tokens : self.rank + 1, to_array(origins).matrix());
  };
  for (const int64_t rank : {int64_t{-1}, int64_t{3}, int64_t{1} << 32}) {
    EXPECT_FAILS(plan({rank, 0, 1}), TW_INVALID_ARGUMENT, "rank 1: row 1 of origins names rank");
  }
  EXPECT_FAILS(plan({0, 1, 1}), TW_INVALID_ARGUMENT, "token 1 of rank 0, which has 1 tokens");
  EXPECT_FAILS(plan({0, -1, 1}), TW_INVALID_ARGUMENT, "row 1 of origins names token -1");
  EXPECT_FAILS(plan({0, 0, 2}), TW_INVALID_ARGUMENT, "names slot 2, but top_k is 2");
  EXPECT_FAILS(plan({0, 0, -1}), TW_INVALID_ARGUMENT, "names slot -1");
  EXPECT_FAILS(plan({0, 0, 0}), TW_INVALID_ARGUMENT, "rank 0: token 0, slot 0",
               "row 1 of rank 1 and row 0 of rank 2");
  EXPECT_FAILS(plan({0, 0, 1}, -1), TW_INVALID_ARGUMENT, "rank 1: tokens is -1");
  EXPECT_FAILS(plan({0, 0, 1}, int64_t{1} << 40), TW_INVALID_ARGUMENT, "the limit is");
  EXPECT_TRUE(plan({2, 2, 1}));

  const Array floats(self.rank == 2 ? TW_FLOAT32 : TW_INT32, 0, 3);
  EXPECT_FAILS(ep.plan(0, floats.matrix()), TW_INVALID_ARGUMENT, "rank 2: origins is float32");
  const Array narrow(TW_INT32, 0, self.rank == 0 ? 2 : 3);
  EXPECT_FAILS(ep.plan(0, narrow.matrix()), TW_INVALID_ARGUMENT, "must have 3 columns");
  const ExpertParallel other(self.comm, Layer{.top_k = 2 + (self.rank / 2)}.options());
  EXPECT_FAILS(other.plan(0, to_array({}).matrix()), TW_MISMATCH, "rank 2 called plan(", "top_k=3");
  expect_usable(self.comm);
}

using Origins = RankCounts;
FOR_RANK_COUNTS(Origins, 1, 2, 5);

TEST_P(Origins, InAnyOrderGiveTheReferencesSums) {
  run_ranks(GetParam(), [](Rank& self) { play_all_styles(self, repeats(24, 120)); });
}

TEST(OriginsOnSim, InAnyOrderGiveTheReferencesSums) {
  for (int seed = 0; seed < repeats(2, 20); ++seed) {
    run_ranks(3, on_sim(seed), [](Rank& self) { play_all_styles(self, 6); });
  }
}

TEST(OriginsAcrossHosts, InAnyOrderGiveTheReferencesSums) {
  for (const Hosts& hosts : {Hosts::blocks({1, 1}), Hosts::interleaved(3, 5)}) {
    run_ranks(hosts.ranks(), {.hosts = hosts},
              [](Rank& self) { play_all_styles(self, repeats(10, 120)); });
  }
}

TEST(BadOrigins, FailEveryRankAndBreakNothing) {
  run_ranks(3, expect_bad_origins_refused);
  run_ranks(3, on_sim(0), expect_bad_origins_refused);
  run_ranks(3, {.hosts = Hosts::blocks({2, 1})}, expect_bad_origins_refused);
}

TEST(PlansFromOrigins, ThatRanksMixUpAreAMismatch) {
  run_ranks(2, [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    const Array none = to_array({});
    const std::array plans{ep.plan(0, none.matrix()), ep.plan(0, none.matrix())};
    const Array empty(Layer{}.dtype, 0, Layer{}.hidden);
    EXPECT_FAILS(ep.combine(empty.matrix(), plans.at(self.rank), empty.matrix()), TW_MISMATCH);
    ep.combine(empty.matrix(), plans[0], empty.matrix());
  });
}

}  // namespace
}  // namespace tilewire::test
