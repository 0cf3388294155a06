// Asynchronous copies through the public interface, on each engine.
#include <algorithm>
#include <cstring>
#include <random>
#include <string_view>
#include <thread>

#include "sim/script.hpp"
#include "support/allocations.hpp"
#include "support/support.hpp"
#include "tilewire/kernels/copy.hpp"

namespace tilewire::test {
namespace {

using Block = std::vector<std::byte>;

JobOptions with_engine(const std::string& engine) {
  JobOptions options;
  options.environment = {{"TILEWIRE_THREADS", engine == "Thread" ? "2" : "1"},
                         {"TILEWIRE_COPY_ENGINE", engine == "None" ? "off" : "auto"},
                         {"TILEWIRE_DEVICE", engine == "Sim" ? "sim" : "cpu"}};
  return options;
}

class Copying : public testing::TestWithParam<std::string> {
 protected:
  static void run(int ranks, const Job::Body& body) {
    run_ranks(ranks, with_engine(GetParam()), body);
  }
};
INSTANTIATE_TEST_SUITE_P(Engines, Copying, testing::Values("Thread", "Waiter", "None", "Sim"),
                         [](const auto& engine) { return engine.param; });

tw_transfer transfer(void* target, const void* source, size_t bytes) {
  return {tw_at_address(target), tw_at_address(source), bytes};
}

size_t thread_count() { return list_directory("/proc/self/task").size(); }

TEST_P(Copying, NamesItsEngineOrWhyThereIsNone) {
  run(1, [](Rank& self) {
    const tw_copy_engine_info info = self.comm.start_copy_engine();
    const bool off = GetParam() == "None";
    const char* working = self.comm.info().threads > 1 ? "thread" : "waiter";
    if (GetParam() == "Sim") working = "sim";
    EXPECT_STREQ(info.engine, off ? "none" : working);
    EXPECT_STREQ(info.reason, off ? "TILEWIRE_COPY_ENGINE is off" : "");
    EXPECT_EQ(info.view.count, off ? 0 : 48);
  });
}

TEST_P(Copying, WritesExactlyItsBytesAtAnyLengthAndAlignment) {
  run(1, [](Rank& self) {
    for (const size_t bytes : {0, 1, 7, 63, 64, 65, 4097, (512 << 10) + 1, (20 << 20) + 3}) {
      const Block source = pattern(bytes, bytes + 64);
      for (size_t shift = 1; shift < (bytes < kMiB ? 64 : 2); shift += 15) {
        Block target(bytes + 128, std::byte{0x5A});
        Block expected = target;
        std::memcpy(&expected[shift], &source[63 - shift], bytes);
        self.comm.copy(&target[shift], &source[63 - shift], bytes).wait();
        ASSERT_EQ(std::memcmp(target.data(), expected.data(), target.size()), 0) << bytes;
      }
    }
  });
}

// Each copy may read what any earlier one wrote. The longest batches outgrow the ring.
TEST_P(Copying, RunsRandomBatchesInOrder) {
  for (const uint64_t start : {uint64_t{0}, (uint64_t{1} << 32) - 100}) {
    JobOptions options = with_engine(GetParam());
    options.environment["TILEWIRE_COUNTER_START"] = std::to_string(start);
    run_ranks(1, options, [start](Rank& self) {
      constexpr size_t kHalf = 20'000;
      std::mt19937 random(start);
      Block memory = pattern(1, 2 * kHalf);
      Block expected = memory;
      for (int round = 0; round < repeats(60, 2000); ++round) {
        std::vector<tw_transfer> batch(random() % (round % 10 == 0 ? 3000 : 20));
        for (tw_transfer& one : batch) {
          const size_t bytes = random() % 100;
          size_t from = random() % (kHalf - bytes);
          size_t to = kHalf + random() % (kHalf - bytes);
          if (random() % 2 == 0) std::swap(from, to);
          one = transfer(&memory[to], &memory[from], bytes);
          std::memcpy(&expected[to], &expected[from], bytes);
        }
        const Event event = self.comm.copy(batch.data(), batch.size());
        if (round % 3 != 2) continue;
        event.wait();
        ASSERT_TRUE(memory == expected) << "round " << round;
      }
      self.comm.close();
    });
  }
}

TEST_P(Copying, ReachesPeersWindowsBothWays) {
  run(3, [](Rank& self) {
    constexpr size_t kPart = 100'001;
    const Window window = self.comm.window(3 * kPart);
    const int next = (self.rank + 1) % 3;
    const int previous = (self.rank + 2) % 3;
    self.comm.copy(window.at(next), pattern(self.rank, kPart).data(), kPart).wait();
    window.signal(next);
    window.wait(previous, 1);
    EXPECT_TRUE(has_pattern(window.data(), previous, kPart));

    Block got(kPart);
    const std::array<tw_transfer, 2> batch = {
        {{window.at(previous, kPart), window.at(next), kPart},
         {tw_at_address(got.data()), window.at(next), kPart}}};
    self.comm.copy(batch.data(), batch.size()).wait();
    self.comm.barrier();
    EXPECT_TRUE(has_pattern(got.data(), self.rank, kPart));
    EXPECT_TRUE(has_pattern(window.data<char>() + kPart, next, kPart));
  });
}

TEST_P(Copying, EndsForACallerThatOnlyTests) {
  run(1, [](Rank& self) {
    const Block source = pattern(3, 3 * kMiB);
    Block target(source.size());
    const Event event = self.comm.copy(target.data(), source.data(), source.size());
    await([&] { return event.test(); });
    EXPECT_TRUE(has_pattern(target.data(), 3, target.size()));
  });
}

// Each source is freed, and each target reused, as soon as its end is reported.
TEST_P(Copying, WritesNothingAfterAReportedEnd) {
  run(1, [](Rank& self) {
    constexpr size_t kCopies = 10'000;
    std::vector<Block> sources(kCopies);
    std::vector<uint64_t> targets(kCopies);
    std::vector<Event> events;
    for (size_t i = 0; i < kCopies; ++i) {
      sources[i] = pattern(i, 8);
      events.push_back(self.comm.copy(&targets[i], sources[i].data(), 8));
    }
    for (size_t i = 0; i < kCopies; ++i) {
      events[i].wait();
      ASSERT_TRUE(has_pattern(&targets[i], i, 8)) << i;
      sources[i] = Block();
      targets[i] = 0;
    }
    self.comm.close();
    EXPECT_EQ(std::ranges::count(targets, 0), kCopies);
  });
}

TEST_P(Copying, FinishesAtCloseWhatWasPendingAndDropped) {
  run(2, [](Rank& self) {
    constexpr size_t kCopies = 10'000;
    Window window = self.comm.window(kCopies * 100);
    const Block source = pattern(5, kCopies * 100);
    if (self.rank == 0) {
      Event last;
      for (size_t at = 0; at < source.size(); at += 100) {
        last = self.comm.copy(window.at(1, at), &source[at], 100);
      }
      window.reset();
      self.comm.close();
      EXPECT_TRUE(last.test());
      last.wait();
    } else {
      EXPECT_FAILS(window.wait(0, 1), TW_PEER_LOST, "closed");
    }
    self.meet();
    EXPECT_TRUE(self.rank == 0 || has_pattern(window.data(), 5, source.size()));
  });
}

// The caller of a call that failed frees the memory, and closes only later.
TEST_P(Copying, LeavesNoCopyInFlightWhenACallFindsTheCommunicatorBroken) {
  run(1, [](Rank& self) {
    const Block source = pattern(6, 16 * kMiB);
    for (const std::string_view call : {"wait", "test", "copy", "copy to a window"}) {
      Block target(source.size());
      const Comm comm = self.comm.split(0);
      const Window window = comm.window(1);
      const Event event = comm.copy(target.data(), source.data(), source.size());
      comm.abort();
      int ended = 0;
      if (call == "wait") {
        tw_event_wait(event.handle(), 0);
      } else if (call == "test") {
        tw_event_test(event.handle(), &ended);
      } else {
        const tw_location to = call == "copy" ? tw_at_address(&ended) : window.at(0);
        EXPECT_FAILS(comm.copy(to, source.data(), 1), TW_ABORTED);
      }
      EXPECT_EQ(target.back(), source.back()) << call;
      EXPECT_TRUE(has_pattern(target.data(), 6, target.size())) << call;
    }
  });
}

TEST_P(Copying, HasEndedEachCallersCopiesWhenACloseFailsItsCall) {
  run(1, [](Rank& self) {
    const Block source = pattern(8, 2 * kMiB);
    for (int round = 0; round < repeats(4, 200); ++round) {
      Comm comm = self.comm.split(0);
      const auto copy_until_it_fails = [&source, handle = comm.handle()] {
        for (tw_status status = TW_OK; status == TW_OK;) {
          Block target(source.size());
          const tw_transfer one = transfer(target.data(), source.data(), source.size());
          tw_event started{};
          if (tw_copy(handle, &one, 1, &started) != TW_OK) return;
          status = tw_event_wait(Event(started).handle(), 0);
          ASSERT_EQ(std::memcmp(target.data(), source.data(), source.size()), 0);
        }
      };
      std::array<std::jthread, 3> callers;
      for (std::jthread& caller : callers) caller = std::jthread(copy_until_it_fails);
      std::this_thread::sleep_for(round % 4 * 2ms);
      comm.close();
    }
  });
}

TEST_P(Copying, EndsBeforeAnExceptionUnwindsPastItsEvent) {
  run(1, [](Rank& self) {
    const Block source = pattern(7, 16 * kMiB);
    Block target(source.size());
    const auto overlap_with_a_failing_call = [&] {
      const Event event = self.comm.copy(target.data(), source.data(), source.size());
      std::ignore = self.comm.window(1, 0);
    };
    EXPECT_FAILS(overlap_with_a_failing_call(), TW_INVALID_ARGUMENT, "signals");
    EXPECT_EQ(target.back(), source.back());
    EXPECT_TRUE(has_pattern(target.data(), 7, target.size()));
  });
}

TEST_P(Copying, ServesMoreCallersThanItHasChannels) {
  run(1, [](Rank& self) {
    std::vector<std::jthread> callers(11);
    for (size_t caller = 0; caller < callers.size(); ++caller) {
      callers[caller] = std::jthread([&self, caller] {
        Block middle(300);
        Block target(300);
        for (int round = 0; round < repeats(50, 2000); ++round) {
          const Block source = pattern(noise(caller, round), 300);
          std::ignore = self.comm.copy(middle.data(), source.data(), 300);
          // The callers' copies go on while the engine is stopped and started under them.
          if (caller == 0 && round % 10 == 5) self.comm.stop_copy_engine();
          self.comm.copy(target.data(), middle.data(), 300).wait();
          ASSERT_TRUE(target == source);
        }
      });
    }
  });
}

TEST_P(Copying, GivesKernelsIndependentChannels) {
  run(1, [](Rank& self) {
    constexpr size_t kChannels = 50;  // The view lacks the last two.
    constexpr size_t kBytes = 1000;
    const Window window = self.comm.window(kChannels * kBytes);
    const Block source = pattern(9, kChannels * kBytes);
    const auto body = [view = self.comm.start_copy_engine().view, from = source.data(), next = 0U,
                       events = std::array<kernels::CopyEvent, kChannels>()](
                          auto& core, const KernelWindow& w) mutable {
      for (; next < kChannels; ++next) {
        const kernels::Copy copy{w.data(0) + next * kBytes, from + next * kBytes, kBytes};
        EXPECT_TRUE(kernels::CopyChannel(view, next).submit(core, copy, events[next]));
      }
      const auto done = [&](const kernels::CopyEvent& event) { return event.done(core); };
      return std::ranges::all_of(events, done) ? Step::kDone : Step::kBlocked;
    };
    run_script(self.comm, window, body);
    EXPECT_TRUE(has_pattern(window.data(), 9, source.size()));
  });
}

TEST_P(Copying, AllocatesNothingInTheSteadyState) {
  if (GetParam() == "Sim") GTEST_SKIP() << "the simulator allocates";
  run(1, [](Rank& self) {
    const Window window = self.comm.window(64);
    const Block source(64);
    self.comm.copy(window.at(0), source.data(), 64).wait();
    const uint64_t before = allocations();
    for (int i = 0; i < 2000; ++i) self.comm.copy(window.at(0), source.data(), 64).wait();
    EXPECT_EQ(allocations(), before);
  });
}

TEST(CopyEngine, ThreadStartsOnFirstNeedSleepsWhenIdleAndEndsWithStop) {
  run_ranks(1, with_engine("Thread"), [](Rank& self) {
    if (self.comm.info().threads < 2) return;
    std::thread([] {}).join();  // A sanitizer starts a thread of its own with the first.
    const auto engines = [] {
      return std::ranges::count_if(list_directory("/proc/self/task"), [](const std::string& task) {
        return read_file("/proc/self/task/" + task + "/comm").starts_with("tilewire-copy");
      });
    };
    EXPECT_EQ(engines(), 0);
    const size_t threads = thread_count();
    for (int life = 0; life < 2; ++life) {
      for (int nap = 0; nap < 2; ++nap) {
        int target = -1;
        self.comm.copy(&target, &nap, sizeof(nap)).wait();
        EXPECT_EQ(target, nap);
        const double before = cpu_ms();
        std::this_thread::sleep_for(100ms);
        EXPECT_LT(cpu_ms() - before, 20);
      }
      EXPECT_EQ(engines(), 1);
      self.comm.stop_copy_engine();
      await([&] { return thread_count() <= threads; });
    }
  });
}

TEST(CopyEngine, KeepsADestroyedWindowUntilItsCopyEnds) {
  run_ranks(1, with_engine("Waiter"), [](Rank& self) {
    const uint64_t empty = self.comm.info().used_bytes;
    Window window = self.comm.window(kMiB);
    fill_pattern(window.data(), 1, kMiB);
    Block target(kMiB);
    const Event event = self.comm.copy(target.data(), window.at(0), kMiB);
    window.reset();
    fill_pattern(self.comm.alloc(kMiB).data(), 2, kMiB);  // This would take the window's place.
    event.wait();
    EXPECT_TRUE(has_pattern(target.data(), 1, kMiB));
    EXPECT_EQ(self.comm.info().used_bytes, empty);
  });
}

// The callback may be slow: Python's queues for the GIL.
TEST(CopyEngine, LetsAWaiterCopyWithFewCallsOfTheInterruptCallback) {
  run_ranks(1, with_engine("Waiter"), [](Rank& /*self*/) {
    int calls = 0;
    auto options = sized<tw_init_options>();
    const tw_unique_id id = unique_id();
    options.id = &id;
    options.size = 1;
    options.interrupted_context = &calls;
    options.interrupted = [](void* count) {
      ++*static_cast<int*>(count);
      return 0;
    };
    const Comm comm = init(options);
    const Block source(kMiB);
    Block target(kMiB);
    // The second batch outgrows the ring, so it also waits to be submitted.
    for (const size_t copies : {1000, 2000}) {
      const std::vector batch(copies, transfer(target.data(), source.data(), kMiB));
      const auto start = std::chrono::steady_clock::now();
      calls = 0;
      comm.copy(batch.data(), batch.size()).wait();
      EXPECT_LE(calls, (std::chrono::steady_clock::now() - start) / 10ms);
    }
  });
}

TEST(CopyEngine, RefusesABadBatchWholeAndSaysWhy) {
  run_ranks(1, [](Rank& self) {
    const Comm other = self.join_another();
    const Window window = self.comm.window(100);
    const Window foreign = other.window(100);
    const tw_location gone = self.comm.window(100).at(0);
    Block data = pattern(1, 200);
    tw_location both = window.at(0);
    both.address = data.data();

    const auto after_a_good_one = [&](const tw_location& target, size_t bytes) {
      const std::array<tw_transfer, 2> batch = {{{window.at(0), tw_at_address(data.data()), 100},
                                                 {target, tw_at_address(data.data()), bytes}}};
      return tw_copy(self.comm.handle(), batch.data(), batch.size(), nullptr);
    };
    const tw_status bad = TW_INVALID_ARGUMENT;
    EXPECT_FAILS(after_a_good_one(window.at(0, 1), 100), bad, "transfer 1", "do not fit");
    EXPECT_FAILS(after_a_good_one(window.at(0, SIZE_MAX), 2), bad, "do not fit");
    EXPECT_FAILS(after_a_good_one(window.at(1), 1), bad, "peer is 1");
    EXPECT_FAILS(after_a_good_one(foreign.at(0), 1), bad, "another communicator");
    EXPECT_FAILS(after_a_good_one(gone, 1), bad, "stale");
    EXPECT_FAILS(after_a_good_one(both, 1), bad, "both an address and a window");
    EXPECT_FAILS(after_a_good_one(tw_at_address(nullptr), 1), bad, "target has neither");
    EXPECT_FAILS(after_a_good_one(tw_at_address(&data[99]), 100), bad, "overlap");
    EXPECT_FAILS(tw_copy(self.comm.handle(), nullptr, 1, nullptr), bad, "transfers is NULL");

    Event event = self.comm.copy(nullptr, 0);
    event.wait();
    EXPECT_EQ(std::memcmp(window.data(), Block(100).data(), 100), 0);
    const tw_event handle = event.handle();
    EXPECT_FAILS(tw_event_wait(handle, -1), bad, "negative");
    EXPECT_FAILS(tw_event_test(handle, nullptr), bad, "ended is NULL");
    event.reset();
    EXPECT_FAILS(tw_event_destroy(handle), bad, "stale");
    self.comm.abort();
    EXPECT_FAILS(after_a_good_one(window.at(0), 1), TW_ABORTED, "broken");
  });
}

TEST(CopyEngine, RefusesADeadPeersWindow) {
  run_ranks(2, [](Rank& self) {
    const Window window = self.comm.window(8);
    self.meet();
    if (self.rank == 1) die();
    const uint64_t word = 1;
    await([&] { return STATUS_OF(self.comm.copy(window.at(1), &word, 8)) != TW_OK; });
    EXPECT_TRUE(contains(tw_last_error(), "rank 1 is lost"));
    self.comm.close();
  });
}

}  // namespace
}  // namespace tilewire::test
