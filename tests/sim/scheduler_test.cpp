// The scheduler's workers and poller on simulated cores.
#include <algorithm>
#include <set>
#include <thread>

#include "support/expect.hpp"
#include "support/noise.hpp"
#include "support/sim.hpp"

namespace tilewire::test {
namespace {

// Each rank copies blocks to the next, signals once a copy has ended, and checks what it gets.
void pass_blocks(Rank& self) {
  constexpr size_t kBlock = 300;
  constexpr int kRounds = 4;
  const int next = (self.rank + 1) % self.size;
  const int previous = (self.rank + self.size - 1) % self.size;
  const Window window = self.comm.window(kRounds * kBlock, kRounds);
  std::array<std::vector<std::byte>, kRounds> blocks;
  int right = 0;
  const Scheduler scheduler(self.comm);
  for (int round = 0; round < kRounds; ++round) {
    const size_t offset = round * kBlock;
    blocks.at(round) = pattern(noise(self.rank, round), kBlock);
    const tw_task sent = scheduler.submit([&, round, offset] {
      self.comm.copy(window.at(next, offset), blocks.at(round).data(), kBlock).defer();
    });
    scheduler.submit(TaskSpec().after(sent), [&, round] { window.signal(next, round); });
    const tw_task came = scheduler.submit([&, round] { window.defer(previous, 1, round); });
    scheduler.submit(TaskSpec().after(came), [&, round, offset] {
      right += has_pattern(window.data<char>() + offset, noise(previous, round), kBlock);
    });
  }
  scheduler.wait();
  EXPECT_EQ(right, kRounds);
}

// One task registers several laps of its core's list.
void overflow_the_list(Rank& self) {
  std::vector<int> retired(400);
  const tw_condition_kind counted = {
      "counted", [](const tw_condition*, uint64_t*) { return 1; },
      [](const tw_condition* condition) { ++*static_cast<int*>(condition->context); }};
  const Scheduler scheduler(self.comm, 1, {counted});
  scheduler.wait(scheduler.submit([&] {
    for (int& count : retired) defer({TW_KIND_USER, nullptr, 0, &count, 0});
  }));
  EXPECT_EQ(std::ranges::count(retired, 1), retired.size());
}

TEST(SimulatedTasks, NeedEveryGuardOfTheirProtocol) {
  const std::set<std::string> guards = expect_every_guard_matters(
      {{1, overflow_the_list}, {2, pass_blocks}}, {"conditions.hpp", "poller.hpp"});
  // The list's write-back, invalidation and two waits, and the polls of a counter and of a copy.
  EXPECT_EQ(guards.size(), 6);
}

TEST(SimulatedTasks, ReportAStaleListOfConditions) {
  const Scenario scenario{1, overflow_the_list};
  const std::set<std::string> guards = guards_of(scenario, {"conditions.hpp"});
  for (const char* kind : {"invalidate@", "write_back@"}) {
    const auto guard = guards.lower_bound(kind);
    ASSERT_TRUE(guard != guards.end() && guard->starts_with(kind));
    const std::string failures = failures_without(*guard, scenario);
    EXPECT_TRUE(contains(failures, "rank 0's poller makes a stale read at conditions.hpp:"))
        << failures;
  }
}

TEST(SimulatedTasks, ReplayFromASeedWithNoThreads) {
  const auto trace = [](int seed) {
    const Shared<uint64_t> result;
    run_ranks(3, on_sim(seed), [&](Rank& self) {
      const size_t threads = list_directory("/proc/self/task").size();
      const Scheduler idle(self.comm);
      EXPECT_EQ(list_directory("/proc/self/task").size(), threads);
      pass_blocks(self);
      self.comm.barrier();
      EXPECT_TRUE(self.comm.sim_info().replays);
      if (self.rank == 0) *result = self.comm.sim_info().trace;
    });
    return *result;
  };
  EXPECT_EQ(trace(1), trace(1));
  EXPECT_NE(trace(1), trace(2));
}

TEST(SimulatedTasks, RunInAnOrderThatVariesUnlessTheGraphFixesIt) {
  std::set<int> orders;
  for (int seed = 0; seed < 8; ++seed) {
    const Shared<int> loose;
    run_ranks(1, on_sim(seed), [&](Rank& self) {
      int fixed = 0;
      const Scheduler scheduler(self.comm);
      for (int digit = 1; digit <= 5; ++digit) {
        scheduler.submit([&, digit] { *loose = (*loose * 10) + digit; });
        scheduler.submit(TaskSpec().writes(&fixed, 1),
                         [&, digit] { fixed = (fixed * 10) + digit; });
      }
      scheduler.wait();
      EXPECT_EQ(fixed, 12345);
    });
    orders.insert(*loose);
  }
  EXPECT_GT(orders.size(), 1);
}

TEST(SimulatedTasks, NameADeadlockInSimulatedTime) {
  run_ranks(2, on_sim(0), [](Rank& self) {
    const Window window = self.comm.window(0);
    const Scheduler scheduler(self.comm);
    const auto start = Clock::now();
    const tw_task first = scheduler.submit(
        TaskSpec("listen"), [&] { window.defer(1 - self.rank, 1, 0, self.rank == 0 ? 50s : 55s); });
    scheduler.submit(TaskSpec().after(first), [&] { window.signal(1 - self.rank); });
    EXPECT_FAILS(scheduler.wait(first, 1s), TW_TIMEOUT, "task 1 has not ended");
    EXPECT_FAILS(scheduler.wait(), TW_TIMEOUT, "expected 1, saw 0", "deadlock",
                 "rank 1 waits in task 1 (listen) on signal from rank 0");
    self.comm.barrier();
    EXPECT_LT(Clock::now() - start, 20s);
  });
}

TEST(SimulatedTasks, MayMakeCollectiveCalls) {
  run_ranks(3, on_sim(3), [](Rank& self) {
    const Scheduler scheduler(self.comm);
    const Window window = self.comm.window(sizeof(int));
    scheduler.submit(TaskSpec().writes(&self.comm, 1),
                     [&] { window.put((self.rank + 1) % self.size, 0, &self.rank, sizeof(int)); });
    scheduler.submit(TaskSpec().writes(&self.comm, 1), [&] { self.comm.barrier(); });
    scheduler.wait();
    EXPECT_EQ(*window.data<int>(), (self.rank + 2) % self.size);
  });
}

TEST(SimulatedTasks, WaitForAnotherThreadAndEndWhenDestroyed) {
  run_ranks(1, on_sim(0), [](Rank& self) {
    const auto alive = std::make_shared<int>();
    Scheduler scheduler(self.comm);
    const tw_task task = scheduler.submit(TaskSpec().manual(), [] {});
    scheduler.submit(TaskSpec().manual(), [alive] {});
    std::jthread other([&] {
      std::this_thread::sleep_for(20ms);
      scheduler.complete(task);
    });
    scheduler.wait(task);
    other.join();
    scheduler.reset();
    EXPECT_EQ(alive.use_count(), 1);
  });
}

TEST(SimulatedTasks, EndWhenAPeerDies) {
  run_ranks(2, on_sim(0), [](Rank& self) {
    const Window window = self.comm.window(0);
    if (self.rank == 1) die();
    const Scheduler scheduler(self.comm);
    scheduler.submit([&] { window.defer(1, 1); });
    EXPECT_FAILS(scheduler.wait(), TW_PEER_LOST, "rank 1 is lost");
  });
}

}  // namespace
}  // namespace tilewire::test
