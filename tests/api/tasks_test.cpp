// The scheduler's graph: order, failure, threads and memory.
#include <malloc.h>
#include <sys/wait.h>
#include <unistd.h>

#include <numeric>
#include <thread>

#include "support/allocations.hpp"
#include "support/support.hpp"

namespace tilewire::test {
namespace {

// The parameter is the number of workers.
using TaskWorkers = testing::TestWithParam<int>;
INSTANTIATE_TEST_SUITE_P(Of, TaskWorkers, testing::Values(1, 2), testing::PrintToStringParamName());

template <class Body>
void with_scheduler(int workers, Body body) {
  run_ranks(1, [&](Rank& self) { body(Scheduler(self.comm, workers)); });
}

void spin(std::chrono::nanoseconds time) {
  for (const auto until = Clock::now() + time; Clock::now() < until;) {
  }
}

size_t thread_count() { return list_directory("/proc/self/task").size(); }

TEST_P(TaskWorkers, RunEachTaskOnceAfterThoseThatItNames) {
  with_scheduler(GetParam(), [](const Scheduler& scheduler) {
    const size_t count = repeats(3'000, 300'000);
    std::vector<tw_task> tasks;
    std::vector<uint64_t> got(count);
    std::vector<uint64_t> wanted(count);
    for (size_t i = 0; i < count; ++i) {
      TaskSpec spec;
      std::vector<size_t> inputs(i == 0 ? 0 : noise(i) % 5);
      for (size_t k = 0; k < inputs.size(); ++k) {
        inputs[k] = i - 1 - (noise(i, k) % std::min<size_t>(i, 40));
        spec.after(tasks[inputs[k]]);
      }
      const auto compute = [i, inputs](std::vector<uint64_t>& values) {
        values[i] += i;
        for (const size_t input : inputs) values[i] = noise(values[i], values[input]);
      };
      compute(wanted);
      tasks.push_back(scheduler.submit(spec, [&got, i, compute] {
        spin(noise(i, 1) % 4 * 2us);
        compute(got);
      }));
      if (i % 500 == 0) scheduler.wait(tasks[i / 2]);
    }
    scheduler.wait();
    EXPECT_EQ(got, wanted);
  });
}

// Random ranges overlap in every way, and there are enough for unused ones to be forgotten.
TEST_P(TaskWorkers, GiveTheSerialResultWhenOrderIsInferredFromBuffers) {
  with_scheduler(GetParam(), [](const Scheduler& scheduler) {
    constexpr size_t kBytes = 4'096;
    std::vector<uint8_t> got(kBytes);
    std::vector<uint8_t> wanted(kBytes);
    for (int i = 0; i < repeats(6'000, 300'000); ++i) {
      const size_t reads = noise(i, 0) % 100;
      const size_t writes = noise(i, 1) % 100;
      const size_t from = noise(i, 2) % (kBytes - reads);
      const size_t to = noise(i, 3) % (kBytes - writes);
      const auto compute = [=](std::vector<uint8_t>& bytes) {
        const uint64_t sum = std::accumulate(&bytes[from], &bytes[from + reads], uint64_t{0});
        for (size_t at = to; at < to + writes; ++at) bytes[at] = noise(sum, bytes[at], i);
      };
      compute(wanted);
      // Every third ends late, so that a missing dependency shows on one worker too.
      const tw_task delay = i % 3 == 0 ? scheduler.submit([] {}) : tw_task{};
      const tw_task task = scheduler.submit(
          TaskSpec().after(delay).reads(&got[from], reads).writes(&got[to], writes),
          [&got, compute] { compute(got); });
      if (i % 300 == 0) scheduler.wait(task);
    }
    scheduler.wait();
    EXPECT_EQ(got, wanted);
  });
}

TEST_P(TaskWorkers, OrderNeitherReadersNorNeighbouringBytes) {
  with_scheduler(GetParam(), [](const Scheduler& scheduler) {
    std::array<char, 3> bytes{};
    const tw_task held =
        scheduler.submit(TaskSpec().reads(bytes.data(), 1).writes(&bytes[1], 1).manual(), [] {});
    scheduler.wait(scheduler.submit(TaskSpec().reads(bytes.data(), 1).writes(&bytes[2], 1), [] {}));
    const tw_task writer = scheduler.submit(TaskSpec().writes(bytes.data(), 1), [] {});
    EXPECT_FAILS(scheduler.wait(writer, 20ms), TW_TIMEOUT, "task 3 has not ended");
    scheduler.complete(held);
    scheduler.wait(writer);
  });
}

TEST_P(TaskWorkers, CancelTheDependantsOfAFailedTaskAndNoOthers) {
  with_scheduler(GetParam(), [](const Scheduler& scheduler) {
    int buffer = 0;
    std::atomic<int> ran = 0;
    const auto alive = std::make_shared<int>();
    const auto count = [&ran, alive] { ++ran; };
    const tw_task bad = scheduler.submit(TaskSpec("load").writes(&buffer, 1),
                                         [] { throw std::runtime_error("no such file"); });
    const tw_task child = scheduler.submit(TaskSpec().after(bad), count);
    const tw_task grandchild = scheduler.submit(TaskSpec().after(child), count);
    scheduler.wait(scheduler.submit(count));
    EXPECT_FAILS(scheduler.wait(bad), TW_TASK_FAILED, "task 1 (load) failed: no such file");
    tw_task culprit{};
    EXPECT_FAILS(tw_task_wait(scheduler.handle(), &grandchild, 0, &culprit), TW_TASK_FAILED,
                 "task 3 was cancelled, because task 1 (load) failed: no such file");
    EXPECT_EQ(culprit.number, bad.number);
    EXPECT_FAILS(scheduler.wait(scheduler.submit(TaskSpec().reads(&buffer, 1), count)),
                 TW_TASK_FAILED, "task 5 was cancelled");
    EXPECT_FAILS(scheduler.wait(), TW_TASK_FAILED, "task 1 (load) failed");
    EXPECT_EQ(ran, 1);
    EXPECT_EQ(alive.use_count(), 2);  // Every task's copy of `count` was released.

    // The buffer is clean once that was reported, but the tasks stay failed.
    scheduler.submit(TaskSpec().reads(&buffer, 1), count);
    scheduler.wait();
    EXPECT_FAILS(scheduler.wait(child), TW_TASK_FAILED, "task 2 failed or was cancelled");
    EXPECT_FAILS(scheduler.wait(scheduler.submit(TaskSpec().after(child), count)), TW_TASK_FAILED,
                 "because task 2 had failed");
    EXPECT_EQ(ran, 2);
  });
}

TEST_P(TaskWorkers, TakeTasksFromTasksAndFromSeveralThreads) {
  with_scheduler(GetParam(), [](const Scheduler& scheduler) {
    const auto client = [&] {
      for (int round = 0; round < repeats(100, 10'000); ++round) {
        int value = 0;
        tw_task inner{};
        scheduler.wait(scheduler.submit([&](tw_task self) {
          inner = scheduler.submit(TaskSpec().after(self), [&] { value *= 3; });
          value = round;
        }));
        scheduler.wait(inner);
        EXPECT_EQ(value, 3 * round);
      }
    };
    const std::array clients = {std::jthread(client), std::jthread(client), std::jthread(client)};
  });
}

TEST_P(TaskWorkers, NeverRunMoreTasksAtOnceThanThereAreWorkers) {
  with_scheduler(GetParam(), [](const Scheduler& scheduler) {
    std::atomic<int> running = 0;
    const auto client = [&] {
      for (int i = 0; i < 20; ++i) {
        scheduler.submit([&] {
          EXPECT_LE(++running, GetParam());
          std::this_thread::sleep_for(200us);
          --running;
        });
      }
      scheduler.wait();
    };
    const std::array clients = {std::jthread(client), std::jthread(client), std::jthread(client)};
  });
}

TEST_P(TaskWorkers, CancelAndReleaseWhatIsLeftWhenDestroyed) {
  run_ranks(1, [](Rank& self) {
    const uint64_t never = 0;
    const auto alive = std::make_shared<int>();
    Scheduler scheduler(self.comm, GetParam());
    const tw_scheduler handle = scheduler.handle();
    Flag deferred;
    const tw_task stuck = scheduler.submit([&, alive] {
      defer(&never, 1);
      *deferred = true;
    });
    scheduler.submit(TaskSpec().after(stuck), [alive] { ADD_FAILURE() << "it ran"; });
    std::jthread waiter(
        [&] { EXPECT_FAILS(tw_task_wait(handle, &stuck, 0, nullptr), TW_ABORTED); });
    await(deferred);
    std::this_thread::sleep_for(50ms);
    scheduler.reset();
    EXPECT_EQ(alive.use_count(), 1);
    const auto spec = sized<tw_task_spec>();
    EXPECT_FAILS(tw_task_submit(handle, &spec, nullptr), TW_INVALID_ARGUMENT, "stale");
  });
}

TEST(TaskThreads, RunSideBySideWithoutAWaitAndSleepWhenIdle) {
  if (machine().cores < 2) GTEST_SKIP() << "needs two cores";
  with_scheduler(2, [](const Scheduler& scheduler) {
    for (int round = 0; round < 3; ++round) {
      std::atomic<int> arrived = 0;
      const auto meet = [&] {
        ++arrived;
        await([&] { return arrived == 2; });
      };
      scheduler.submit(meet);
      await([&] { return arrived == 1; });
      scheduler.submit(meet);
      scheduler.wait();

      const double before = cpu_ms();
      std::this_thread::sleep_for(100ms);
      EXPECT_LT(cpu_ms() - before, 10);
    }
  });
}

TEST(Tasks, UseNoMoreThreadsThanTheRanksBudget) {
  run_ranks(2, [](Rank& self) {
    const size_t before = thread_count();
    Scheduler scheduler(self.comm, 1'000);
    EXPECT_EQ(thread_count() - before, self.comm.info().threads - 1);
    scheduler.reset();
    await([&] { return thread_count() == before; });
  });
}

TEST(Tasks, TakeMemoryOnlyWhileTheyLive) {
  if (kSanitized) GTEST_SKIP() << "the sanitizer has an allocator of its own";
  with_scheduler(1, [](const Scheduler& scheduler) {
    uintptr_t address = 0;
    const auto run_waves = [&](int waves, bool fresh_buffers) {
      const tw_span read{&scheduler, 1};
      tw_span written{};
      auto spec = sized<tw_task_spec>();
      spec.function = [](void*, tw_task) -> const char* {
        static const uint64_t one = 1;
        defer(&one, 1);
        return nullptr;
      };
      spec.reads = &read;
      spec.writes = &written;
      spec.read_count = spec.write_count = 1;
      for (int i = 1; i <= waves * 1'000; ++i) {
        address += fresh_buffers ? 8 : 0;
        written = {reinterpret_cast<void*>(address), 8};  // NOLINT(performance-no-int-to-ptr)
        EXPECT_OK(tw_task_submit(scheduler.handle(), &spec, nullptr));
        if (i % 1'000 == 0) scheduler.wait();
      }
    };
    const auto heap_bytes = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
    run_waves(10, true);
    const size_t bytes = heap_bytes();
    run_waves(repeats(200, 10'000), true);
    EXPECT_LT(heap_bytes(), bytes + (256 * kKiB));

    run_waves(2, false);
    const uint64_t before = allocations();
    run_waves(20, false);
    EXPECT_EQ(allocations(), before);
  });
}

TEST(Tasks, TimeOutOnAFunctionThatDoesNotReturn) {
  if (machine().cores < 2) GTEST_SKIP() << "needs two cores";
  run_ranks(1, {.timeout = 100ms}, [](Rank& self) {
    Flag started;
    Flag go;
    const Scheduler scheduler(self.comm);
    scheduler.submit([&] {
      *started = true;
      await(go);
    });
    await(started);
    EXPECT_FAILS(scheduler.wait(), TW_TIMEOUT, "(0.1 s): 1 of the tasks have not ended");
    *go = true;
    scheduler.wait(60s);
    // A long graph is not a long wait.
    for (int i = 0; i < 100; ++i) {
      scheduler.submit(TaskSpec().writes(&self, 1), [] { std::this_thread::sleep_for(2ms); });
    }
    scheduler.wait();
  });
}

TEST(Tasks, RefuseBadArgumentsAndGoOn) {
  run_ranks(1, [](Rank& self) {
    const Scheduler scheduler(self.comm, 1);
    const Scheduler other(self.comm, 1);
    const auto submit = [&](auto change) {
      auto spec = sized<tw_task_spec>();
      change(spec);
      return tw_task_submit(scheduler.handle(), &spec, nullptr);
    };
    const tw_task foreign = other.submit([] {});
    const tw_task plain = scheduler.submit([] {});
    const tw_span endless{&plain, SIZE_MAX};
    const tw_status bad = TW_INVALID_ARGUMENT;
    EXPECT_FAILS(tw_task_submit(scheduler.handle(), nullptr, nullptr), bad, "spec is NULL");
    EXPECT_FAILS(tw_task_wait({}, nullptr, 0, nullptr), bad, "not a scheduler handle");
    EXPECT_FAILS(submit([](auto& spec) { spec.struct_size = 8; }), bad, "spec->struct_size is 8");
    EXPECT_FAILS(submit([](auto& spec) { spec.after_count = 2; }), bad, "after is NULL");
    EXPECT_FAILS(submit([](auto& spec) { spec.timeout_ms = -1; }), bad, "negative");
    EXPECT_FAILS(scheduler.submit(TaskSpec().writes(endless.data, endless.bytes), [] {}), bad,
                 "writes[0]", "past the last address");
    EXPECT_FAILS(scheduler.submit(TaskSpec().after(foreign), [] {}), bad, "not one of this");
    EXPECT_FAILS(scheduler.wait(tw_task{}), bad, "not one of this");
    EXPECT_FAILS(scheduler.complete(plain), bad, "not submitted as manual");
    EXPECT_FAILS(Scheduler(self.comm, -1), bad, "workers is -1");
    EXPECT_FAILS(Scheduler(self.comm, 0, {{"name", nullptr, nullptr}}), bad, "kinds[0]");
    const uint64_t word = 0;
    EXPECT_FAILS(defer(&word, 0), bad, "only a task's function");

    const Window window = self.comm.window(0);
    const Comm part = self.comm.split(0);
    const Window foreign_window = part.window(0);
    bool checked = false;
    scheduler.submit([&] {
      EXPECT_FAILS(scheduler.wait(), bad, "cannot wait for its own scheduler");
      EXPECT_FAILS(tw_scheduler_destroy(scheduler.handle()), bad, "its own scheduler");
      EXPECT_FAILS(tw_defer(nullptr), bad, "condition is NULL");
      EXPECT_FAILS(defer(nullptr, 1), bad, "aligned 64-bit word");
      EXPECT_FAILS(defer({TW_KIND_USER, &word, 0, nullptr, 0}), bad, "kind is 1");
      EXPECT_FAILS(window.defer(1, 1), bad, "peer is 1");
      EXPECT_FAILS(window.defer(TW_ANY_PEER, 1), bad, "one peer at a time");
      EXPECT_FAILS(window.defer(0, 1, 1), bad, "signal is 1");
      EXPECT_FAILS(foreign_window.defer(0, 1), bad, "another communicator");
      EXPECT_FAILS(part.copy(&checked, &word, 0).defer(), bad, "another communicator");
      other.wait();
      checked = true;
    });
    scheduler.wait();
    EXPECT_TRUE(checked);
  });
}

TEST(Tasks, BelongToTheParentAfterAFork) {
  with_scheduler(0, [](const Scheduler& scheduler) {
    scheduler.wait(scheduler.submit([] {}));
    const pid_t child = must(fork(), "fork");
    if (child == 0) {
      const auto spec = sized<tw_task_spec>();
      const bool refused = tw_task_submit(scheduler.handle(), &spec, nullptr) != TW_OK;
      _exit(refused && tw_scheduler_destroy(scheduler.handle()) == TW_OK ? 0 : 1);
    }
    int status = -1;
    must(waitpid(child, &status, 0), "waitpid");
    EXPECT_EQ(status, 0);
    scheduler.wait(scheduler.submit([] {}));
  });
}

}  // namespace
}  // namespace tilewire::test
