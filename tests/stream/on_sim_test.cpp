// The streaming kernels on simulated cores, whose queue pairs deliver blocks late and out of order.
#include <cstring>

#include "stream/labels.hpp"
#include "stream/model.hpp"
#include "support/sim.hpp"
#include "support/support.hpp"

namespace tilewire::test {
namespace {

const Layer kAscend{.experts = 64,
                    .hidden = 5120,
                    .top_k = 6,
                    .dtype = TW_FLOAT16,
                    .wire = TW_WIRE_INT8,
                    .per_route = true};

Environment cores(int all, int senders) {
  return {{"TILEWIRE_SIM_CORES", std::to_string(all)},
          {"TILEWIRE_SENDERS", std::to_string(senders)}};
}

TEST(SimulatedStreams, EightRanksOfFortyTwoWorkersAndTwentyTwoSendersCombineInt8Routes) {
  for (const int64_t tokens : full() ? std::vector{32, 128} : std::vector{32}) {
    run_ranks(8, on_sim(3, cores(64, 22)), [tokens](Rank& self) {
      expect_modelled(self.comm, HostMap(8), Round(kAscend, 0, self.size, tokens), path(1));
    });
  }
}

TEST(SimulatedStreams, RoundsFollowEachOtherWithNoBarrierWhileOneRankIsSlow) {
  const int rounds = full() ? 1000 : 8;
  run_ranks(8, on_sim(4, full() ? cores(64, 22) : cores(6, 2)), [rounds](Rank& self) {
    Layer layer = kAscend;
    layer.hidden = 64;
    const ExpertParallel ep(self.comm, layer.options());
    // Three plans in turn, so that what either round before has left is wrong for the next.
    std::vector<Round> played;
    std::vector<Exchange> exchanges;
    for (int number = 0; number < 3; ++number) {
      std::vector<int64_t> tokens(self.size, 4);
      tokens[number] = full() ? 70 : 9;  // More chunks than a lane has slots.
      played.emplace_back(layer, number, tokens);
      exchanges.emplace_back(self.comm, ep, played.back()).dispatch();
    }
    const Window idle = self.comm.window(0);
    for (int number = 0; number < rounds; ++number) {
      // Simulated time passes only while a rank waits.
      if (self.rank == 5 && number % 4 == 0) {
        EXPECT_FAILS(idle.wait(5, 1, 0, 1ms), TW_TIMEOUT);
      }
      const Exchange& exchange = exchanges[number % 3];
      scribble(exchange.out.matrix());
      exchange.call_combine();
      check_against_model(played[number % 3], {}, HostMap(8), self.rank, exchange.out.matrix());
    }
  });
}

TEST(SimulatedStreams, AnySplitOfTheCoresGivesTheSameBits) {
  const HostMap hosts{0, 1, 0};
  int seed = 0;
  for (const auto& [all, senders] : {std::pair{1, 0}, {1, 5}, {2, 0}, {2, 1}, {7, 6}, {7, 2}}) {
    JobOptions options = on_sim(++seed, cores(all, senders));
    options.join = false;
    run_ranks(3, options, labelled(hosts, [&](Rank& self) {
                const Layer layer{.hidden = 300, .top_k = 3, .wire = TW_WIRE_FP8};
                expect_modelled(self.comm, hosts, Round(layer, 0, self.size, 30), path(3));
              }));
  }
}

// All ones are above every tag. The layers' rows differ, so that payloads and flags would trade
// places if they could.
TEST(SimulatedStreams, PayloadsThatLookLikeFlagsAreHarmless) {
  for (int seed = 0; seed < (full() ? 20 : 2); ++seed) {
    run_ranks(2, on_sim(seed), [](Rank& self) {
      for (const int64_t hidden : {500, 121, 256}) {
        const Layer layer{.hidden = hidden, .dtype = TW_FLOAT32, .per_route = true};
        const ExpertParallel ep(self.comm, layer.options());
        Exchange ones(self.comm, ep, all_nan(layer, 0, self.size));
        scribble(ones.dispatch().y);
        ones.call_combine();
        ones.call_combine();
        expect_modelled(self.comm, {0, 1}, ep, Round(layer, 1, self.size));
      }
    });
  }
}

TEST(SimulatedStreams, FailWithoutAnyOneOfTheirGuards) {
  const auto rounds = [](Rank& self) {
    const Layer layer{.hidden = 256, .per_route = true};
    const ExpertParallel ep(self.comm, layer.options());
    for (int number = 0; number < 2; ++number) {
      expect_modelled(self.comm, {0, 1}, ep, Round(layer, number, self.size, 16));
    }
  };
  const auto two_levels = [](Rank& self) {
    const HostMap hosts{0, 0, 1};
    set_variable("TILEWIRE_HOST", std::to_string(hosts[self.rank]));
    self.comm = self.join_another();
    for (const tw_wire wire : {TW_WIRE_NATIVE, TW_WIRE_INT8}) {
      const Layer layer{.hidden = 200, .dtype = TW_FLOAT16, .wire = wire};
      const ExpertParallel ep(self.comm, layer.options());
      for (const Weights weights : {Weights::kAtDispatch, Weights::kAtCombine}) {
        Round round(layer, std::to_underlying(weights), self.size, 16);
        round.answer_value = [](const Token& token, int64_t slot, int64_t col) {
          return static_cast<double>(noise(token.key, slot, col) % 60'000);  // Some sums overflow.
        };
        expect_modelled(self.comm, hosts, ep, round,
                        {.places = {Place::kPrivate}, .weights = weights});
      }
    }
    // Only here does an old notice carry the signature of the present call.
    int turn = 0;
    Round round({}, 0, self.size, 4);
    round.answer_value = [&](const Token&, int64_t, int64_t) { return turn; };
    const ExpertParallel ep(self.comm, round.layer.options());
    Exchange again(self.comm, ep, round);
    again.dispatch();
    for (; turn < 6; ++turn) {
      again.write_answers(again.y);
      again.combine();
    }
  };
  expect_every_guard_matters(
      {{2, rounds, cores(3, 1)}, {3, two_levels, cores(3, 1)}},
      {"meetings.hpp", "records.hpp", "streams.hpp", "stream_dispatch.hpp", "stream_combine.hpp"});
}

}  // namespace
}  // namespace tilewire::test
