// How the ranks of a simulation take turns, and what happens when they cannot.
#include <unistd.h>

#include <csignal>
#include <thread>

#include "support/exchange.hpp"
#include "support/expect.hpp"
#include "support/sim.hpp"

namespace tilewire::test {
namespace {

using Traces = std::array<uint64_t, 4>;

Traces traces(int seed, std::chrono::milliseconds lag) {
  const Shared<Traces> result;
  run_ranks(4, on_sim(seed), [&](Rank& self) {
    std::this_thread::sleep_for(lag * self.rank);
    expect_usable(self.comm);
    const Comm half = self.comm.split(self.rank % 2);
    std::this_thread::sleep_for(lag * (3 - self.rank));
    expect_correct_on_all_paths(half, Round({}, 1, 2, 4 + (self.rank % 2)));
    self.comm.barrier();
    const tw_sim_info info = self.comm.sim_info();
    EXPECT_TRUE(info.replays);
    EXPECT_EQ(info.seed, seed);
    result->at(self.rank) = info.trace;
  });
  return *result;
}

TEST(Turns, ASeedReplaysARunWhateverTheRealTiming) {
  std::set<Traces> distinct;
  constexpr int kSeeds = 4;
  for (int seed = 0; seed < kSeeds; ++seed) {
    const Traces first = traces(seed, 0ms);
    EXPECT_EQ(traces(seed, 20ms), first) << "seed " << seed;
    distinct.insert(first);
  }
  EXPECT_EQ(distinct.size(), kSeeds);
}

TEST(Turns, RanksMayBeThreads) {
  JobOptions options = on_sim(0);
  options.threads = true;
  run_ranks(3, options, [](Rank& self) {
    expect_usable(self.comm);
    EXPECT_TRUE(self.comm.sim_info().replays);
  });
}

TEST(Turns, AWaitThatTimesOutTakesOnlySimulatedTimeAndBreaksNothing) {
  run_ranks(2, on_sim(0), [](Rank& self) {
    const Window window = self.comm.window(0);
    const auto start = Clock::now();
    if (self.rank == 0) {
      EXPECT_FAILS(tw_wait(window.handle(), 1, 0, 1, 50'000, nullptr), TW_TIMEOUT, "deadlock");
    }
    self.comm.barrier();
    EXPECT_LT(Clock::now() - start, 20s);
    EXPECT_TRUE(self.comm.sim_info().replays);
  });
}

TEST(Turns, RanksThatWaitForEachOtherOutsideGoOnWithoutReplay) {
  JobOptions options = on_sim(0);
  options.timeout = 2s;
  run_ranks(3, options, [](Rank& self) {
    for (int number = 0; number < 5; ++number) {
      expect_usable(self.comm, number);
      self.meet();
    }
    EXPECT_FALSE(self.comm.sim_info().replays);
  });
}

TEST(Turns, ARankThatNeverComesIsATimeout) {
  JobOptions options = on_sim(0);
  options.timeout = 1s;
  run_ranks(2, options, [](Rank& self) {
    if (self.rank == 0) {
      EXPECT_FAILS(self.comm.barrier(), TW_TIMEOUT, "waiting for rank 1");
    }
    self.meet();
  });
}

TEST(Turns, ARankThatClosesOrDiesIsLost) {
  for (const bool dies : {false, true}) {
    run_ranks(3, on_sim(0), [dies](Rank& self) {
      self.comm.barrier();
      if (self.rank == 1 && dies) die();
      if (self.rank == 1) return;
      EXPECT_FAILS(self.comm.barrier(), TW_PEER_LOST, "rank 1 is lost");
    });
  }
}

TEST(Turns, ARankThatIsKilledWhileItHasTheTurnHangsNobody) {
  for (int seed = 0; seed < 5; ++seed) {
    const Flag busy;
    Job job(3, on_sim(seed), [&](Rank& self) {
      const auto play = [&] {
        for (int number = 0;; ++number) {
          expect_usable(self.comm, number);
          *busy = true;
        }
      };
      EXPECT_FAILS(play(), TW_PEER_LOST, "rank 1 is lost");
    });
    job.await([&] { return busy->load(); });
    job.kill(1);
    EXPECT_EQ(job.failures(), "");
  }
}

TEST(Turns, RanksOnDifferentDevicesRefuseEachOther) {
  run_ranks(3, {.join = false}, [](Rank& self) {
    if (self.rank == 1) set_variable("TILEWIRE_DEVICE", "sim");
    EXPECT_FAILS(self.join_another(), TW_MISMATCH, "sim only on rank 1");
  });
}

TEST(Turns, OnlySimCanBeDescribed) {
  run_ranks(1, [](Rank& self) {
    EXPECT_STREQ(self.comm.info().device, "cpu");
    EXPECT_FAILS(self.comm.sim_info(), TW_INVALID_ARGUMENT, "TILEWIRE_DEVICE");
  });
}

}  // namespace
}  // namespace tilewire::test
