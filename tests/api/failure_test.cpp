// Ranks that die, leave, stall or collide in the middle of their work.
#include <thread>

#include "support/support.hpp"
#include "support/tripwire.hpp"

namespace tilewire::test {
namespace {

// Large enough for a tripwire, and for a call to be under way when it trips.
const Layer kLayer{.hidden = 2048};
constexpr int kTokens = 64;

// Plays checked rounds until one fails.
void play_until_failure(const Comm& comm, std::atomic<int>& rounds) {
  const ExpertParallel ep(comm, Layer{}.options());
  for (int number = 0;; ++number, ++rounds) {
    expect_correct(comm, ep, Round({}, number, comm.size(), 4), path(number));
  }
}

TEST(Kill, AtARandomMomentIsNamedOnEverySurvivor) {
  for (int trial = 0; trial < repeats(32, 100) && !HasFailure(); ++trial) {
    const int victim = trial % 4;
    const Shared<std::atomic<int>> rounds;
    const Shared<std::atomic<Clock::time_point>> killed_at;
    Job job(4, {}, [&](Rank& self) {
      self.meet();
      EXPECT_FAILS(play_until_failure(self.comm, *rounds), TW_PEER_LOST);
      EXPECT_LT(ms_since(*killed_at), allowance_ms(100));
      EXPECT_EQ(tw_last_error_rank(), victim);
      // The survivors leave one by one, and the first rank lost stays the same.
      std::this_thread::sleep_for(self.rank * 2ms);
      EXPECT_FAILS(self.comm.barrier(), TW_PEER_LOST);
      EXPECT_EQ(tw_last_error_rank(), victim);
    });
    job.await([&] { return *rounds > 0; });
    std::this_thread::sleep_for(noise(trial) % 5000 * 1us);
    *killed_at = Clock::now();
    job.kill(victim);
    EXPECT_EQ(job.failures(), "") << "trial " << trial;
  }
}

TEST(Kill, InTheMiddleOfDispatchGivesNoRankHalfTheRows) {
  run_ranks(3, [](Rank& self) {
    const ExpertParallel ep(self.comm, kLayer.options());
    Exchange exchange(self.comm, ep, Round(kLayer, 0, 3, kTokens));
    if (self.rank == 1) set_tripwire(exchange.x.matrix(), die);
    EXPECT_FAILS(exchange.call_dispatch(), TW_PEER_LOST, "rank 1");
  });
}

TEST(Kill, InTheMiddleOfPartialSumsGivesNoRankHalfTheSums) {
  run_ranks(2, [](Rank& self) {
    const ExpertParallel ep(self.comm, kLayer.options());
    Exchange exchange(self.comm, ep, Round(kLayer, 0, {kTokens, 0}), path(1));
    exchange.dispatch();
    self.meet();
    if (self.rank == 1) set_tripwire(exchange.y, die);
    EXPECT_FAILS(exchange.call_combine(), TW_PEER_LOST, "rank 1");
  });
}

TEST(Kill, IsSeenByCheckAndLeavesResultsValid) {
  run_ranks(2, [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    Exchange exchange(self.comm, ep, Round({}, 0, 2));
    exchange.dispatch();
    self.comm.check();
    self.meet();
    if (self.rank == 1) die();
    await([&] { return tw_check(self.comm.handle()) != TW_OK; });
    EXPECT_FAILS(self.comm.check(), TW_PEER_LOST, "rank 1");
    self.comm.close();
    exchange.check_rows();
  });
}

using Leaving = RankCounts;
FOR_RANK_COUNTS(Leaving, 2, 3, 8);

TEST_P(Leaving, RightAfterOnesPartFailsNoOne) {
  for (int trial = 0; trial < repeats(24, 240) && !HasFailure(); ++trial) {
    run_ranks(GetParam(), [&](Rank& self) {
      const ExpertParallel ep(self.comm, kLayer.options());
      // One rank has all the tokens, and so the most to do.
      std::vector<int64_t> tokens(self.size);
      tokens[trial % self.size] = kTokens;
      Exchange exchange(self.comm, ep, Round(kLayer, trial, tokens), path(trial / 6));
      const int last_call = trial % 6;
      if (last_call == 1) self.comm.barrier();
      if (last_call == 2) std::ignore = self.comm.window(8);
      if (last_call == 3) std::ignore = self.comm.split(0);
      if (last_call >= 4) exchange.dispatch();
      if (last_call == 5) exchange.combine();
      if (noise(trial, self.rank) % 2 == 0) die();
    });
  }
}

TEST(Signals, OfARankThatHasLeftStillCount) {
  run_ranks(2, [](Rank& self) {
    const Window window = self.comm.window(8);
    if (self.rank == 1) {
      window.put_signal(0, 0, "goodbye", 8);
      self.comm.close();
    }
    self.meet();
    if (self.rank == 1) return;
    std::this_thread::sleep_for(20ms);
    EXPECT_EQ(window.wait(1, 1), 1);
    EXPECT_STREQ(window.data<char>(), "goodbye");
    EXPECT_FAILS(window.wait(1, 2), TW_PEER_LOST, "rank 1");
  });
}

// Rank 1 stalls while it sums from rank 0's answers. Rank 0 gives up and overwrites them.
void expect_reader_notices(std::chrono::milliseconds timeout, tw_status (*give_up)(tw_comm),
                           tw_status status) {
  const Flag stalled;
  const Flag overwritten;
  run_ranks(2, {.timeout = timeout}, [&](Rank& self) {
    const ExpertParallel ep(self.comm, kLayer.options());
    Exchange exchange(self.comm, ep, Round(kLayer, 0, 2, kTokens));
    exchange.dispatch();
    if (self.rank == 1) {
      set_tripwire(exchange.out.matrix(), [&] {
        *stalled = true;
        await(overwritten);
      });
      EXPECT_NE(STATUS_OF(exchange.call_combine()), TW_OK);
      return;
    }
    const std::jthread other([&, handle = self.comm.handle()] {
      await(stalled);
      if (give_up != nullptr) give_up(handle);
    });
    EXPECT_FAILS(exchange.call_combine(), status);
    scribble(exchange.y);
    *overwritten = true;
  });
}

TEST(StalledReader, FailsIfItsPeerTimedOut) { expect_reader_notices(1s, nullptr, TW_TIMEOUT); }
TEST(StalledReader, FailsIfItsPeerAborted) { expect_reader_notices(60s, tw_abort, TW_ABORTED); }
TEST(StalledReader, FailsIfItsPeerClosed) { expect_reader_notices(60s, tw_close, TW_ABORTED); }

TEST(StalledWriter, HarmsNothingThatItsPeerHoldsAfterTimingOut) {
  const Flag refilled;
  run_ranks(2, {.timeout = 1s}, [&](Rank& self) {
    const ExpertParallel ep(self.comm, kLayer.options());
    Exchange exchange(self.comm, ep, Round(kLayer, 0, 2, kTokens));
    std::vector<Buffer> held;
    constexpr size_t kBytes = 2 * kTokens * 2048 * 2;
    const auto hold = [&] {
      Buffer buffer = self.comm.alloc(kBytes);
      fill_pattern(buffer.data(), 1, kBytes);
      held.push_back(std::move(buffer));
    };
    hold();
    if (self.rank == 1) {
      set_tripwire(exchange.x.matrix(), [&] { await(refilled); });
      if (STATUS_OF(exchange.call_dispatch()) == TW_OK) exchange.check_rows();
    } else {
      EXPECT_FAILS(exchange.call_dispatch(), TW_TIMEOUT, "rank 1");
      // A broken communicator may refuse these, but must not hand out the rows' block.
      while (held.size() < 8 && STATUS_OF(hold()) == TW_OK) {
      }
      *refilled = true;
    }
    self.meet();
    for (const Buffer& buffer : held) EXPECT_TRUE(has_pattern(buffer.data(), 1, kBytes));
  });
}

TEST(Overlap, OfTwoThreadsFailsTheSecondAndSparesTheFirst) {
  run_ranks(2, [](Rank& self) {
    const ExpertParallel ep(self.comm, kLayer.options());
    Exchange exchange(self.comm, ep, Round(kLayer, 0, 2, kTokens));
    std::atomic<int> step = 0;
    set_tripwire(exchange.x.matrix(), [&] {
      step = 1;
      await([&] { return step == 2; });
    });
    const std::jthread second([&] {
      await([&] { return step == 1; });
      EXPECT_FAILS(self.comm.barrier(), TW_INVALID_ARGUMENT, "thread");
      // Local calls may overlap.
      EXPECT_EQ(STATUS_OF(self.comm.alloc(kMiB)), TW_OK);
      EXPECT_OK(tw_trim(self.comm.handle()));
      step = 2;
    });
    exchange.dispatch().combine();
  });
}

TEST(Abort, FailsEveryLaterCallOnEveryRank) {
  run_ranks(3, [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    const Window window = self.comm.window(8);
    Exchange open(self.comm, ep, Round({}, 0, 3));
    Exchange next(self.comm, ep, Round({}, 1, 3));
    open.dispatch();
    self.meet();
    if (self.rank == 1) self.comm.abort();
    self.meet();
    EXPECT_FAILS(self.comm.check(), TW_ABORTED, "rank 1");
    EXPECT_FAILS(self.comm.barrier(), TW_ABORTED, "rank 1");
    EXPECT_FAILS(self.comm.split(0), TW_ABORTED);
    EXPECT_FAILS(self.comm.window(8), TW_ABORTED);
    EXPECT_FAILS(next.call_dispatch(), TW_ABORTED);
    EXPECT_FAILS(open.call_combine(), TW_ABORTED);
    EXPECT_FAILS(window.put_signal(0, 0, "a", 1), TW_ABORTED);
    EXPECT_FAILS(window.wait(0, 1), TW_ABORTED);
    EXPECT_OK(tw_abort(self.comm.handle()));
    open.check_rows();
  });
}

TEST(Close, FromAnotherThreadAtARandomMomentIsClean) {
  for (int trial = 0; trial < repeats(20, 200) && !HasFailure(); ++trial) {
    run_ranks(2, {.threads = trial % 2 == 0}, [&](Rank& self) {
      std::atomic<int> rounds = 0;
      const std::jthread closer([&, handle = self.comm.handle()] {
        if (self.rank == 1) return;
        await([&] { return rounds > 0; });
        std::this_thread::sleep_for(noise(trial) % 1000 * 1us);
        EXPECT_OK(tw_close(handle));
      });
      // A wrong result would throw something else.
      const tw_status status = STATUS_OF(play_until_failure(self.comm, rounds));
      EXPECT_TRUE(status == TW_ABORTED ||
                  status == (self.rank == 0 ? TW_INVALID_ARGUMENT : TW_PEER_LOST))
          << tw_last_error();
    });
  }
}

TEST(InterruptCallback, ThatThrowsBreaksTheCommunicatorAndStopsTheWorkers) {
  run_ranks(2, {.join = false, .environment = {{"TILEWIRE_THREADS", "2"}}}, [](Rank& self) {
    auto options = sized<tw_init_options>();
    options.rank = self.rank;
    options.size = self.size;
    options.id = self.ids.data();
    if (self.rank == 0)
      options.interrupted = [](void*) -> int { throw std::runtime_error("enough"); };
    const Comm comm = init(options);
    const Layer layer{.hidden = 4096};
    const ExpertParallel ep(comm, layer.options());
    Exchange exchange(comm, ep, Round(layer, 0, 2, 128));
    if (self.rank == 0) {
      EXPECT_FAILS(exchange.call_dispatch(), TW_SYSTEM_ERROR, "enough");
    }
    self.meet();
    EXPECT_FAILS(comm.check(), TW_ABORTED, "rank 0");
  });
}

}  // namespace
}  // namespace tilewire::test
