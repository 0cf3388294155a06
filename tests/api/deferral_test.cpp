// Tasks that return before they end: conditions, completion by hand, and what ends their waits.
#include <thread>

#include "support/support.hpp"

namespace tilewire::test {
namespace {

// The parameter is the number of workers.
using DeferringWorkers = testing::TestWithParam<int>;
INSTANTIATE_TEST_SUITE_P(Of, DeferringWorkers, testing::Values(1, 2),
                         testing::PrintToStringParamName());

void set(uint64_t& word, uint64_t value) { std::atomic_ref(word).store(value); }

// A kind of the user's, whose context counts its retires.
const tw_condition_kind kEqual = {
    "equal",
    [](const tw_condition* condition, uint64_t* seen) {
      *seen = *static_cast<const std::atomic<uint64_t>*>(condition->address);
      if (*seen > condition->expected) return -1;
      return *seen == condition->expected ? 1 : 0;
    },
    [](const tw_condition* condition) { ++*static_cast<std::atomic<int>*>(condition->context); }};

TEST_P(DeferringWorkers, HoldDependantsBackUntilEveryConditionHolds) {
  // The list's positions pass 2^32, and so do the counters.
  run_ranks(1, {.environment = {{"TILEWIRE_COUNTER_START", "4294967196"}}}, [](Rank& self) {
    constexpr uint64_t kHigh = (uint64_t{1} << 32) + 1;
    std::vector<uint64_t> words(1'000, 1);
    bool ran = false;
    const Scheduler scheduler(self.comm, GetParam());
    const tw_task first = scheduler.submit([&] {
      for (const uint64_t& word : words) defer(&word, kHigh);
    });
    const tw_task second = scheduler.submit(TaskSpec().after(first), [&] { ran = true; });
    scheduler.wait(scheduler.submit([] {}));
    for (size_t i = 0; i < words.size(); ++i) set(words[i], i == 777 ? kHigh - 1 : kHigh);
    EXPECT_FAILS(scheduler.wait(second, 30ms), TW_TIMEOUT, "task 2 has not ended");
    EXPECT_FALSE(ran);
    const std::jthread later([&] {
      std::this_thread::sleep_for(30ms);  // The poller is asleep by then, and no bell rings.
      set(words[777], kHigh + 1);
    });
    scheduler.wait(second);
    EXPECT_TRUE(ran);
  });
}

TEST_P(DeferringWorkers, EndTenThousandWaitingTasksWhileOthersRun) {
  run_ranks(1, [](Rank& self) {
    constexpr uint64_t kTasks = 10'000;
    uint64_t counter = 0;
    std::atomic<uint64_t> early = 0;
    std::atomic<uint64_t> ended = 0;
    const Scheduler scheduler(self.comm, GetParam());
    for (uint64_t i = 1; i <= kTasks; ++i) {
      const tw_task waits = scheduler.submit([&, i] { defer(&counter, i); });
      scheduler.submit(TaskSpec().after(waits), [&, i] {
        early += std::atomic_ref(counter).load() < i ? 1 : 0;
        ++ended;
      });
    }
    // There is always a ready task, so only a busy worker can poll.
    std::function<void()> tick = [&] {
      ++std::atomic_ref(counter);
      if (ended != kTasks) scheduler.submit(tick);
    };
    scheduler.submit(tick);
    scheduler.wait();
    EXPECT_EQ(early, 0);
    EXPECT_EQ(ended, kTasks);
  });
}

TEST_P(DeferringWorkers, NameAConditionThatNeverHolds) {
  run_ranks(1, {.timeout = 100ms}, [](Rank& self) {
    const uint64_t word = 3;
    const Window window = self.comm.window(0);
    window.signal(0);
    const Scheduler scheduler(self.comm, GetParam());
    const auto start = Clock::now();
    const tw_task stuck = scheduler.submit(TaskSpec("stuck"), [&] {
      defer(&word, 4, 1h);  // It must not outlast the other.
      defer(&word, 5, 30ms);
    });
    const tw_task after = scheduler.submit(TaskSpec().after(stuck), [] { ADD_FAILURE(); });
    EXPECT_FAILS(scheduler.wait(after), TW_TASK_FAILED, "cancelled, because task 1 (stuck)");
    EXPECT_GE(ms_since(start), 30);
    EXPECT_LT(ms_since(start), 30 + allowance_ms(200));
    EXPECT_FAILS(scheduler.wait(), TW_TIMEOUT,
                 (testing::Message() << "task 1 (stuck) on rank 0 timed out (0.03 s) on counter at "
                                     << &word << ": expected 5, saw 3")
                     .GetString());

    // With the communicator's timeout on both, the condition's is the one reported.
    scheduler.submit([&] { window.defer(0, 2); });
    EXPECT_FAILS(scheduler.wait(), TW_TIMEOUT, "(0.1 s) on signal from rank 0 at 0x",
                 "expected 2, saw 1");
    self.comm.check();
  });
}

TEST_P(DeferringWorkers, RetireEachOfAUsersConditionsExactlyOnce) {
  run_ranks(1, [](Rank& self) {
    enum : uint8_t { kHolds, kFails, kTimesOut, kFunctionFails, kClosed, kCases };
    std::array<std::atomic<int>, kCases> retired{};
    const std::atomic<uint64_t> value = 5;
    Scheduler scheduler(self.comm, GetParam(), {kEqual});
    const auto submit = [&](int which, uint64_t expected, int64_t timeout_ms) {
      return scheduler.submit([&, which, expected, timeout_ms] {
        for (int i = 0; i < 200; ++i) {
          defer({TW_KIND_USER, &value, expected, &retired.at(which), timeout_ms});
        }
        if (which == kFunctionFails) throw std::runtime_error("afterwards");
      });
    };
    submit(kClosed, 6, 0);
    scheduler.wait(submit(kHolds, 5, 0));
    EXPECT_FAILS(scheduler.wait(submit(kFails, 4, 0)), TW_TASK_FAILED, "failed on equal at 0x",
                 "expected 4, saw 5");
    EXPECT_FAILS(scheduler.wait(submit(kTimesOut, 6, 10)), TW_TIMEOUT, "on equal at 0x");
    EXPECT_FAILS(scheduler.wait(submit(kFunctionFails, 6, 0)), TW_TASK_FAILED, "afterwards");
    EXPECT_EQ(retired[kClosed], 0);
    scheduler.reset();
    for (const std::atomic<int>& count : retired) EXPECT_EQ(count, 200);
  });
}

TEST_P(DeferringWorkers, EndAfterTheirCopiesEvenIfTheyFail) {
  for (const char* threads : {"1", "2"}) {  // The poller drains the ring, or an engine does.
    run_ranks(1, {.environment = {{"TILEWIRE_THREADS", threads}}}, [](Rank& self) {
      constexpr size_t kBytes = (2 * kMiB) + 1;
      const std::vector<std::byte> source = pattern(1, kBytes);
      const uint64_t used = self.comm.info().used_bytes;
      const Scheduler scheduler(self.comm, GetParam());
      for (const bool fails : {false, true}) {
        std::vector<std::byte> target(kBytes);
        Window window = self.comm.window(kBytes);
        scheduler.submit([&] {
          self.comm.copy(window.at(0), source.data(), kBytes).defer();
          self.comm.copy(target.data(), window.at(0), kBytes).defer();
          window.reset();
          if (fails) throw std::runtime_error("afterwards");
        });
        EXPECT_EQ(STATUS_OF(scheduler.wait()), fails ? TW_TASK_FAILED : TW_OK);
        EXPECT_EQ(target, source);
        EXPECT_EQ(self.comm.info().used_bytes, used);  // Retiring let go of the window.
      }
    });
  }
}

// 10,000 chained tasks, which another thread completes early, late and twice.
TEST_P(DeferringWorkers, LetAnotherThreadCompleteTasks) {
  run_ranks(1, [](Rank& self) {
    constexpr int kTasks = 10'000;
    constexpr int kBad = kTasks - 10;
    std::vector<tw_task> tasks;
    tasks.reserve(kTasks);
    std::atomic<int> ran = 0;
    std::atomic<int> completed = 0;
    const Scheduler scheduler(self.comm, GetParam());
    for (int i = 0; i < kTasks; ++i) {
      tasks.push_back(
          scheduler.submit(TaskSpec().after(i == 0 ? tw_task{} : tasks.back()).manual(), [&, i] {
            EXPECT_EQ(ran++, i);
            EXPECT_GE(completed, i);
          }));
    }
    const std::jthread completer([&] {
      for (int i = 0; i <= kBad; ++i) {
        const bool late = noise(i) % 8 == 0 || i == kBad;
        while (late && ran <= i) std::this_thread::yield();
        if (i % 2'000 == 0) std::this_thread::sleep_for(15ms);  // until the poller sleeps
        ++completed;
        scheduler.complete(tasks[i], i == kBad ? "the disk is full" : nullptr);
        EXPECT_FAILS(tw_task_complete(scheduler.handle(), tasks[i], "twice"), TW_INVALID_ARGUMENT,
                     "already");
      }
    });
    EXPECT_FAILS(scheduler.wait(tasks.back()), TW_TASK_FAILED,
                 "cancelled, because task 9991 failed: the disk is full");
    EXPECT_EQ(ran, kBad + 1);

    const tw_task never = scheduler.submit(TaskSpec().manual(20ms), [] {});
    EXPECT_FAILS(scheduler.wait(never), TW_TIMEOUT, "task 10001", "on completion at");
    EXPECT_FAILS(scheduler.complete(never), TW_INVALID_ARGUMENT, "already ended");
  });
}

TEST_P(DeferringWorkers, EndOnAnInterruptWhetherBusyOrAsleep) {
  for (const bool busy : {false, true}) {
    run_ranks(1, {.join = false}, [&](Rank& self) {
      Clock::time_point due = Clock::now() + 100ms;
      auto options = sized<tw_init_options>();
      options.id = self.ids.data();
      options.size = 1;
      options.interrupted_context = &due;
      options.interrupted = [](void* time) {
        return Clock::now() >= *static_cast<Clock::time_point*>(time) ? 1 : 0;
      };
      const Comm comm = init(options);
      std::function<void()> again;
      const Scheduler scheduler(comm, GetParam());
      again = [&] { scheduler.submit(again); };
      if (busy) again();
      scheduler.submit(TaskSpec().manual(), [] {});
      EXPECT_FAILS(scheduler.wait(), TW_INTERRUPTED);
      EXPECT_LT(ms_since(due), allowance_ms(200));
      EXPECT_FAILS(scheduler.submit([] {}), TW_ABORTED, "interrupted");
      EXPECT_FAILS(scheduler.wait(), TW_ABORTED);
    });
  }
}

TEST_P(DeferringWorkers, EndWhenAnotherThreadAbortsOrCloses) {
  for (const auto end : {tw_abort, tw_close}) {
    run_ranks(1, [&](Rank& self) {
      const Window window = self.comm.window(0);
      const Scheduler scheduler(self.comm, GetParam());
      const tw_task waits = scheduler.submit([&] { window.defer(0, 1); });
      scheduler.submit(TaskSpec().after(waits), [] { ADD_FAILURE(); });
      scheduler.wait(scheduler.submit([] {}));
      const std::jthread other([&] {
        std::this_thread::sleep_for(30ms);
        EXPECT_OK(end(self.comm.handle()));
      });
      EXPECT_FAILS(scheduler.wait(), TW_ABORTED);
    });
  }
}

// Each rank's whole graph is submitted first, and no worker ever waits for a peer.
TEST(DeferringThreads, PassBlocksRoundARing) {
  run_ranks(3, {.threads = true}, [](Rank& self) {
    constexpr size_t kBlock = 100;
    const int rounds = repeats(200, 20'000);
    const int previous = (self.rank + self.size - 1) % self.size;
    const Window window = self.comm.window(rounds * kBlock);
    const Scheduler scheduler(self.comm);
    int checked = 0;
    for (int round = 0; round < rounds; ++round) {
      scheduler.submit(TaskSpec().writes(&checked, 1), [&, round] {
        window.put_signal((self.rank + 1) % self.size, round * kBlock,
                          pattern(noise(self.rank, round), kBlock).data(), kBlock);
        window.defer(previous, round + 1);
      });
      scheduler.submit(TaskSpec().writes(&checked, 1), [&, round] {
        checked +=
            has_pattern(window.data<char>() + round * kBlock, noise(previous, round), kBlock);
      });
    }
    scheduler.wait();
    EXPECT_EQ(checked, rounds);
  });
}

TEST(Deferring, UsesLittleOfACoreWhileItWaits) {
  run_ranks(2, [](Rank& self) {
    const Window window = self.comm.window(0);
    if (self.rank == 1) {
      std::this_thread::sleep_for(600ms);
      window.signal(0);
      return;
    }
    const Scheduler scheduler(self.comm);
    scheduler.submit([&] { window.defer(1, 1); });
    const double before = cpu_ms();
    scheduler.wait();
    EXPECT_LT(cpu_ms() - before, 30);
  });
}

TEST(Deferring, EndsWhenAPeerDies) {
  run_ranks(3, [](Rank& self) {
    const uint64_t never = 0;
    const Window window = self.comm.window(0);
    if (self.rank == 2) {
      std::this_thread::sleep_for(100ms);
      die();
    }
    const auto start = Clock::now();
    const Scheduler scheduler(self.comm);
    // Rank 1 waits for nothing of the lost rank's.
    const tw_task waits =
        scheduler.submit([&] { self.rank == 0 ? window.defer(2, 1) : defer(&never, 1); });
    const tw_task after = scheduler.submit(TaskSpec().after(waits), [] { ADD_FAILURE(); });
    EXPECT_FAILS(scheduler.wait(after), TW_PEER_LOST, "rank 2 is lost");
    EXPECT_EQ(tw_last_error_rank(), 2);
    EXPECT_LT(ms_since(start), 100 + allowance_ms(100));
    EXPECT_FAILS(Scheduler(self.comm), TW_PEER_LOST);
  });
}

TEST(Deferring, NoticesALostPeerWhileAlwaysBusy) {
  run_ranks(2, [](Rank& self) {
    const Window window = self.comm.window(0);
    if (self.rank == 1) die();
    std::function<void()> again;
    const Scheduler scheduler(self.comm, 1);
    const tw_task waits = scheduler.submit([&] { window.defer(1, 1); });
    again = [&] { scheduler.submit(again); };
    again();
    EXPECT_FAILS(scheduler.wait(waits, 20s), TW_PEER_LOST, "rank 1 is lost");
  });
}

TEST(Deferring, EndsForAPeerThatClosedOnlyIfItsSignalIsMissing) {
  run_ranks(2, [](Rank& self) {
    const Window window = self.comm.window(0);
    if (self.rank == 1) {
      window.signal(0);
      self.comm.close();
    }
    self.meet();
    if (self.rank == 1) return;
    const Scheduler scheduler(self.comm);
    const tw_task waits = scheduler.submit(TaskSpec().manual(50ms), [&] { window.defer(1, 1); });
    EXPECT_FAILS(scheduler.wait(waits), TW_TIMEOUT, "completion");
    EXPECT_FAILS(scheduler.wait(scheduler.submit([&] { window.defer(1, 2); })), TW_PEER_LOST,
                 "rank 1 is lost: it closed");
  });
}

}  // namespace
}  // namespace tilewire::test
