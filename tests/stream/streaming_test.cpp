// Dispatch and combine between hosts, over each kind of queue pair.
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <thread>

#include "stream/labels.hpp"
#include "stream/model.hpp"
#include "support/allocations.hpp"
#include "support/sim.hpp"
#include "support/support.hpp"

namespace tilewire::test {
namespace {

enum class Medium : uint8_t { kMemory, kSim, kNetwork, kSlowNetwork };

// NOLINTBEGIN(bugprone-throwing-static-initialization): a test program may die of that
const HostMap kPair{0, 1};
const HostMap kTwoOfFour{0, 0, 0, 0, 1, 1, 1, 1};
const HostMap kUneven{0, 1, 2, 2, 1, 2};
const HostMap kThree{0, 0, 1};
// NOLINTEND(bugprone-throwing-static-initialization)

Job start(Medium medium, const HostMap& hosts, const Job::Body& body,
          const Environment& more = {}) {
  const auto size = static_cast<int>(hosts.size());
  if (medium >= Medium::kNetwork) {
    return {size,
            {.environment = more, .hosts = {hosts, medium == Medium::kSlowNetwork ? 1000 : 0}},
            body};
  }
  JobOptions options = medium == Medium::kSim ? on_sim(1, more) : JobOptions{.environment = more};
  options.join = false;
  return {size, options, labelled(hosts, body)};
}

class Streaming : public testing::TestWithParam<Medium> {
 protected:
  static void run(const HostMap& hosts, const Job::Body& body, const Environment& more = {}) {
    const std::string failures = start(GetParam(), hosts, body, more).failures();
    EXPECT_TRUE(failures.empty()) << failures;
  }

  // A layer and a batch that go several times round each lane.
  static Layer wide_layer() {
    return {.hidden = GetParam() == Medium::kSim ? 100 : 5000, .top_k = 3, .dtype = TW_FLOAT32};
  }
  static int64_t many_tokens() { return GetParam() == Medium::kSim ? 20 : 130; }
};

std::string name_of(const testing::TestParamInfo<Medium>& info) {
  return std::array{"Memory", "Sim", "Network", "SlowNetwork"}[std::to_underlying(info.param)];
}
INSTANTIATE_TEST_SUITE_P(Over, Streaming,
                         testing::Values(Medium::kMemory, Medium::kSim, Medium::kNetwork), name_of);

TEST(StreamingOnASlowLink, GivesTheModelsBitsOnEveryTopology) {
  for (const HostMap& hosts : {kPair, kTwoOfFour, kUneven}) {
    const auto body = [&](Rank& self) {
      const Layer layer{.experts = 64, .hidden = 5120, .top_k = 6, .dtype = TW_FLOAT16};
      expect_modelled(self.comm, hosts, Round(layer, 0, self.size, full() ? 300 : 4), path(3));
    };
    EXPECT_EQ(start(Medium::kSlowNetwork, hosts, body).failures(), "");
  }
}

TEST_P(Streaming, GivesTheModelsBitsOnEveryTopologyAndPath) {
  for (const HostMap& hosts : {kPair, kTwoOfFour, kUneven}) {
    run(hosts, [&](Rank& self) {
      ASSERT_EQ(self.comm.info().host, hosts[self.rank]);
      const Layer layer{.experts = 17, .hidden = 67, .top_k = 4};
      const ExpertParallel ep(self.comm, layer.options());
      for (int turn = 0; turn < (full() ? 64 : 8); ++turn) {
        std::vector<int64_t> tokens(self.size, 19);
        tokens[turn % self.size] = turn % 3;
        Style style = path(turn);
        style.weights = kWeights[(turn + (turn / kPaths)) % kWeights.size()];
        // Rows with gaps between their elements would be copied to shared memory first.
        style.layout =
            std::array{Layout::kContiguous, Layout::kRowsReversed, Layout::kOddStride}[turn % 3];
        expect_modelled(self.comm, hosts, ep, Round(layer, turn, tokens), style);
      }
    });
  }
}

TEST_P(Streaming, CarriesBatchesThatOutgrowItsLanes) {
  run(kThree, [](Rank& self) {
    for (const bool invariant : {false, true}) {
      Layer layer = wide_layer();
      layer.invariant = invariant;
      expect_modelled(self.comm, kThree, Round(layer, 1, self.size, many_tokens()), path(3));
    }
  });
}

TEST_P(Streaming, QuantisesWhatCrossesALinkAndNothingElse) {
  run(kThree, [](Rank& self) {
    int turn = 0;
    for (const tw_dtype dtype : kRowTypes) {
      for (const tw_wire wire : {TW_WIRE_INT8, TW_WIRE_FP8}) {
        for (const int form : {0, 1, 2, 3}) {
          Layer layer{.hidden = 300, .top_k = 3, .dtype = dtype, .wire = wire};
          layer.group_scales = form % 2 != 0;
          layer.per_route = form >= 2;
          ++turn;
          expect_modelled(self.comm, kThree, Round(layer, turn, self.size, 7), path(turn / 3));
        }
      }
    }
  });
}

TEST_P(Streaming, KeepsInvariantBitsEqualToThoseOfOneHost) {
  run(kUneven, [](Rank& self) {
    expect_correct_on_all_paths(
        self.comm, oddly_routed({.hidden = 40, .top_k = 5, .invariant = true}, 0, self.size));
  });
}

TEST_P(Streaming, TakesOddRouting) {
  run(kThree, [](Rank& self) {
    for (const bool per_route : {false, true}) {
      const Layer layer{.experts = 2, .hidden = 33, .top_k = 4, .per_route = per_route};
      const ExpertParallel ep(self.comm, layer.options());
      expect_modelled(self.comm, kThree, ep, oddly_routed(layer, 0, self.size), path(1));
      expect_modelled(self.comm, kThree, ep, Round(layer, 1, self.size, 0));
      for (const int64_t id : {-1, 1}) {
        Round round(layer, 2, self.size, 70);
        round.route([id](const Token&, int64_t) { return id; });
        expect_modelled(self.comm, kThree, ep, round, path(1));
      }
    }
  });
}

TEST_P(Streaming, WidensASumThatOverflowsAndKeepsSpecialValues) {
  run(kThree, [](Rank& self) {
    for (const tw_wire wire : {TW_WIRE_NATIVE, TW_WIRE_INT8}) {
      const Layer layer{.experts = 3, .hidden = 40, .top_k = 6, .dtype = TW_FLOAT16, .wire = wire};
      Round round(layer, 0, self.size, 12);
      round.route([](const Token&, int64_t slot) { return slot / 2; });
      // The parts of ranks 1 and 2 overflow, and cancel.
      round.answer_value = [](const Token& token, int64_t slot, int64_t col) -> double {
        const std::array special{-0.0, 0x1p-24, double{INFINITY}, double{NAN}};
        if (token.key % 2 == 0) return col == 3 ? special[token.key / 2 % 4] : 0;
        return std::array{1, 60000, -60000}[slot / 2];
      };
      for (const int turn : {0, 1}) {
        Style style = path(turn);
        style.weights = Weights::kNowhere;
        expect_modelled(self.comm, kThree, round, style);
      }
    }
  });
}

TEST_P(Streaming, TakesWeightsAtCombineFromOneRankAlone) {
  run(kThree, [](Rank& self) {
    for (int late = 0; late < self.size; ++late) {
      Style style = path(1);
      if (self.rank == late) style.weights = Weights::kTwice;
      expect_modelled(self.comm, kThree, Round({.top_k = 4}, late, self.size, 9), style);
    }
  });
}

TEST_P(Streaming, CombinesOpenDispatchesInAnyOrderWhileItsLanesGrow) {
  run(kThree, [](Rank& self) {
    const Round small({.hidden = 8}, 0, self.size, 5);
    const Round large({.hidden = 40'000, .top_k = 5, .invariant = true}, 1, self.size, 1);
    const ExpertParallel first(self.comm, small.layer.options());
    const ExpertParallel second(self.comm, large.layer.options());
    Exchange early(self.comm, first, small);
    Exchange late(self.comm, second, large);
    early.dispatch();
    late.dispatch();
    for (const Exchange* exchange : {&late, &early, &early, &late}) {
      scribble(exchange->out.matrix());
      exchange->call_combine();
      exchange->check_sums();
    }
  });
}

TEST_P(Streaming, LeavesWhatAMismatchedCallHasSentUnread) {
  run(kThree, [](Rank& self) {
    const Layer layer = wide_layer();
    const ExpertParallel ep(self.comm, layer.options());
    const Round round(layer, 0, self.size, many_tokens() / 2);
    Exchange wrong(self.comm, ep, all_nan(layer, 1, self.size));
    Exchange right(self.comm, ep, round);
    wrong.dispatch();
    right.dispatch();
    for (int odd = 0; odd < self.size; ++odd) {
      const Row before = load_row(wrong.out.matrix(), 0);
      EXPECT_FAILS((self.rank == odd ? right : wrong).call_combine(), TW_MISMATCH, "combine");
      if (self.rank == odd) {
        EXPECT_FAILS(ep.combine(tw_matrix{}, wrong.dispatched, wrong.out.matrix()),
                     TW_INVALID_ARGUMENT);
      } else {
        EXPECT_FAILS(wrong.call_combine(), TW_INVALID_ARGUMENT, "rank " + std::to_string(odd));
      }
      EXPECT_EQ(load_row(wrong.out.matrix(), 0), before);
      right.call_combine();
      check_against_model(round, {}, kThree, self.rank, right.out.matrix());
    }
  });
}

TEST_P(Streaming, NamesRanksThatDisagreeAboutTheWire) {
  run(kPair, [](Rank& self) {
    const Round round({.wire = TW_WIRE_INT8, .per_route = self.rank == 1}, 0, self.size);
    EXPECT_FAILS(expect_modelled(self.comm, kPair, round), TW_MISMATCH, "per_route=true");
    expect_usable(self.comm);
  });
}

TEST_P(Streaming, HandsExpertsFp8RowsAndScales) {
  for (const HostMap& hosts : {HostMap{0, 0}, kThree}) {
    run(hosts, [&](Rank& self) {
      const Round round({.hidden = 300, .fp8_dispatch = true}, 0, self.size, 9);
      const ExpertParallel ep(self.comm, round.layer.options());
      Exchange exchange(self.comm, ep, round, path(1));
      exchange.call_dispatch();
      const tw_matrix rows = exchange.dispatched.rows;
      const tw_matrix scales = exchange.dispatched.scales;
      const std::vector<Route> routes = routes_to(round, self.rank);
      ASSERT_EQ(rows.dtype, TW_FLOAT8_E4M3);
      ASSERT_EQ(std::tuple(rows.rows, rows.cols, scales.rows, scales.cols),
                std::tuple(std::ssize(routes), 300, std::ssize(routes), 3));
      for (int64_t row = 0; row < rows.rows; ++row) {
        std::vector<float> sent;
        for (const uint64_t bits :
             round.input(round.batches[routes[row].source][routes[row].token]))
          sent.push_back(static_cast<float>(decode(bits, round.layer.dtype)));
        const Scaled expected = quantised(sent, TW_WIRE_FP8, true, false);
        const Row values = load_row(rows, row);
        const Row factors = load_row(scales, row);
        for (size_t col = 0; col < values.size(); ++col) {
          ASSERT_EQ(from_float8(values[col]), expected.values[col]);
          ASSERT_EQ(decode(factors[col / 128], TW_FLOAT32), expected.scales[col]);
        }
      }
      exchange.answer();
      exchange.call_combine();
      check_against_model(round, path(1), hosts, self.rank, exchange.out.matrix());
    });
  }
}

TEST_P(Streaming, MatchesTheModelForSeededShapesAndHosts) {
  for (int seed = 0; seed < repeats(4, 150); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    int draws = 0;
    const auto below = [&](uint64_t end) { return static_cast<int>(noise(seed, ++draws) % end); };
    HostMap hosts{0, 1};
    for (int more = below(5); more > 0; --more) hosts.push_back(below(3));
    Layer layer{1 + below(40), 1 + below(700), 1 + below(9), kRowTypes[below(3)], below(4) == 0};
    for (int expert = 0; seed % 2 == 0 && expert < layer.experts; ++expert) {
      layer.placement.push_back(below(hosts.size()));
    }
    layer.wire = layer.invariant ? TW_WIRE_NATIVE : static_cast<tw_wire>(below(3));
    layer.group_scales = layer.wire != TW_WIRE_NATIVE && below(2) == 0;
    layer.per_route = below(4) == 0;
    Style style{{}, kWeights[below(kWeights.size())]};
    std::vector<int64_t> tokens;
    for (size_t rank = 0; rank < hosts.size(); ++rank) {
      style.places.push_back(kPlaces[below(kPlaces.size())]);
      tokens.push_back(below(4) == 0 ? 0 : below(40));
    }
    run(hosts, [&](Rank& self) {
      for (int number = 0; number < 3; ++number) {
        expect_modelled(self.comm, hosts, Round(layer, number, tokens), style);
      }
    });
  }
}

// As ps shows it.
char state_of(pid_t pid) {
  const std::string stat = read_file("/proc/" + std::to_string(pid) + "/stat");
  return stat.at(stat.rfind(')') + 2);
}

// For a process that gives its id just before it calls the library.
void stop_when_it_sleeps(const std::atomic<pid_t>& pid) {
  await([&] { return pid != 0; });
  std::this_thread::sleep_for(100ms);
  await([&] { return state_of(pid) == 'S'; });
  kill(pid, SIGSTOP);
  await([&] { return state_of(pid) == 'T'; });
}

class StreamingInRealTime : public Streaming {};
INSTANTIATE_TEST_SUITE_P(Over, StreamingInRealTime,
                         testing::Values(Medium::kMemory, Medium::kNetwork, Medium::kSlowNetwork),
                         name_of);

TEST_P(StreamingInRealTime, StagesNoMoreForALargeBatchThanForASmallOne) {
  if (GetParam() == Medium::kSlowNetwork) GTEST_SKIP() << "it would only take longer";
  run(kPair, [](Rank& self) {
    constexpr int64_t kHidden = 5000;
    const ExpertParallel ep(self.comm, ep_options(2, kHidden, 1, TW_FLOAT32));
    const auto held_beyond_rows = [&](int64_t tokens) {
      std::vector<float> x(tokens * kHidden, 1);
      const std::vector<int32_t> ids(tokens, 1 - self.rank);
      const tw_matrix rows = tw_matrix_of(x.data(), TW_FLOAT32, tokens, kHidden);
      const Dispatched arrived = ep.dispatch(rows, tw_matrix_of(ids.data(), TW_INT32, tokens, 1));
      const std::vector<float> y(x.size(), 2);
      ep.combine(tw_matrix_of(y.data(), TW_FLOAT32, tokens, kHidden), arrived, rows);
      EXPECT_EQ(x, y);
      // What a call has used and freed stays in the cache.
      const tw_comm_info info = self.comm.info();
      return info.used_bytes + info.cached_bytes - (x.size() * sizeof(float));
    };
    const uint64_t small = held_beyond_rows(1);
    EXPECT_LT(held_beyond_rows(2000), small + (6 * kMiB));  // An arena grows with headroom.
  });
}

// Rank 0 merges rank 1's rows for rank 2. Both are stopped in mid-stream while rank 1 gives up and
// reuses its rows, and each then finds work to do before it learns of that.
TEST_P(StreamingInRealTime, SendsNoRowsOfANeighbourThatHasGivenUp) {
  const Shared<std::array<std::atomic<pid_t>, 3>> callers;
  const Flag may_call;
  run(kThree, [&](Rank& self) {
    Round round(wide_layer(), 0, {0, 0, 60});
    round.route([](const Token&, int64_t) { return 5; });
    const ExpertParallel ep(self.comm, round.layer.options());
    Exchange exchange(self.comm, ep, round);
    exchange.dispatch();
    if (self.rank != 1) {
      if (self.rank == 2) await(may_call);
      (*callers)[self.rank] = getpid();
      EXPECT_FAILS(exchange.call_combine(), TW_ABORTED);
      return;
    }
    std::jthread caller([&] { EXPECT_FAILS(exchange.call_combine(), TW_ABORTED); });
    stop_when_it_sleeps((*callers)[0]);
    *may_call = true;
    stop_when_it_sleeps((*callers)[2]);
    self.comm.abort();
    caller.join();
    scribble(exchange.y);
    kill((*callers)[0], SIGCONT);
    std::this_thread::sleep_for(100ms);
    kill((*callers)[2], SIGCONT);
  });
}

TEST_P(StreamingInRealTime, SharesALargeBatchAmongThreadsInAnyRoles) {
  for (const char* senders : {"0", "1"}) {
    run(kPair,
        [](Rank& self) {
          expect_modelled(self.comm, kPair, Round(wide_layer(), 0, self.size, many_tokens()));
        },
        {{"TILEWIRE_THREADS", "2"}, {"TILEWIRE_SENDERS", senders}});
  }
}

// Rank 0 calls combine, and is stopped in it. Only then does rank 1 call.
TEST_P(StreamingInRealTime, SendsBeforeItsPeerHasCalledUnlessThereIsAGate) {
  for (const bool gate : {false, true}) {
    const Shared<std::atomic<pid_t>> early;
    run(kPair,
        [&](Rank& self) {
          const Round round({}, 0, self.size);
          const ExpertParallel ep(self.comm, round.layer.options());
          Exchange exchange(self.comm, ep, round);
          exchange.dispatch();
          if (self.rank == 0) {
            *early = getpid();
            exchange.call_combine();
            return;
          }
          stop_when_it_sleeps(*early);
          std::atomic<bool> done = false;
          std::jthread caller([&] {
            exchange.call_combine();
            done = true;
          });
          if (gate) {
            std::this_thread::sleep_for(200ms);
            EXPECT_FALSE(done);
          } else {
            caller.join();
          }
          kill(*early, SIGCONT);
          await([&] { return done.load(); });
          exchange.check_sums();
        },
        {{"TILEWIRE_START_GATE", gate ? "on" : "off"}});
  }
}

TEST_P(StreamingInRealTime, NamesARankThatStopsInTheMiddleOfAStream) {
  const Shared<std::atomic<pid_t>> early;
  run(kPair, [&](Rank& self) {
    const Comm comm = init(self.ids[1], self.rank, self.size, self.rank == 0 ? 60s : 600ms);
    const Round round(wide_layer(), 0, self.size, many_tokens());
    const ExpertParallel ep(comm, round.layer.options());
    Exchange exchange(comm, ep, round);
    self.meet();
    exchange.dispatch();
    if (self.rank == 0) {
      *early = getpid();
      EXPECT_FAILS(exchange.call_combine(), TW_TIMEOUT, "rank 1 timed out");
      return;
    }
    stop_when_it_sleeps(*early);
    EXPECT_FAILS(exchange.call_combine(), TW_TIMEOUT, "waiting for rank 0");
    kill(*early, SIGCONT);
  });
}

TEST_P(StreamingInRealTime, NamesARankThatIsKilledInTheMiddleOfAStream) {
  for (const int victim : {1, 2}) {
    const Shared<std::atomic<int>> rounds;
    Job job = start(GetParam(), kThree, [&](Rank& self) {
      const Round round(wide_layer(), 0, self.size, many_tokens());
      const ExpertParallel ep(self.comm, round.layer.options());
      Exchange exchange(self.comm, ep, round, path(1));
      exchange.call_dispatch();
      exchange.answer();
      const auto for_ever = [&] {
        for (;; ++*rounds) {
          exchange.call_dispatch();
          exchange.call_combine();
        }
      };
      EXPECT_FAILS(for_ever(), TW_PEER_LOST);
      EXPECT_EQ(tw_last_error_rank(), victim);
    });
    job.await([&] { return *rounds >= 10; });
    job.kill(victim);
    EXPECT_EQ(job.failures(), "");
  }
}

TEST_P(StreamingInRealTime, HasRoundsThatAllocateNothingOnceWarm) {
  run(kThree, [](Rank& self) {
    const Round round(wide_layer(), 0, self.size, 20);
    const ExpertParallel ep(self.comm, round.layer.options());
    Exchange exchange(self.comm, ep, round, path(1));
    exchange.call_dispatch();
    exchange.answer();
    const auto play = [&] {
      for (int turn = 0; turn < 5; ++turn) {
        exchange.call_dispatch();
        exchange.call_combine();
      }
    };
    const auto count = [&] { return std::pair(self.comm.info().grow_count, allocations()); };
    // A transport's pools grow to the deepest queue that it has seen, which is a matter of chance.
    int quiet = 0;
    for (int turn = 0; turn < 10; ++turn) {
      const auto before = count();
      play();
      quiet += count() == before ? 1 : 0;
    }
    EXPECT_GE(quiet, GetParam() == Medium::kMemory ? 8 : 3);
  });
}

}  // namespace
}  // namespace tilewire::test
