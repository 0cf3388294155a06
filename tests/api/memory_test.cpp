// Shared memory: who owns it, how it is recycled, and what happens when it runs out.
#include <deque>
#include <memory>
#include <thread>

#include "support/allocations.hpp"
#include "support/support.hpp"

namespace tilewire::test {
namespace {

using Memory = RankCounts;
FOR_RANK_COUNTS(Memory, 1, 2, 3, 8);

TEST(Alloc, GivesAlignedBlocksThatNeverOverlapAmongThreads) {
  run_ranks(1, [](Rank& self) {
    const uint64_t before = self.comm.info().used_bytes;
    const auto churn = [&](int thread) {
      struct Block {
        Buffer buffer;
        uint64_t seed = 0;
        size_t bytes = 0;
      };
      std::vector<Block> blocks(40);
      for (int step = 0; step < 2000; ++step) {
        const uint64_t seed = noise(thread, step);
        Block& block = blocks[seed % blocks.size()];
        ASSERT_TRUE(has_pattern(block.buffer.data(), block.seed, block.bytes));
        const size_t bytes = noise(seed) % kMiB >> step % 21;
        block = {self.comm.alloc(bytes), seed, bytes};
        ASSERT_NE(block.buffer.data(), nullptr);
        ASSERT_EQ(reinterpret_cast<uintptr_t>(block.buffer.data()) % 64, 0);
        fill_pattern(block.buffer.data(), seed, bytes);
        if (step % 300 == 0) self.comm.trim();
      }
    };
    std::thread other(churn, 1);
    churn(0);
    other.join();
    EXPECT_EQ(self.comm.info().used_bytes, before);
  });
}

TEST(Alloc, RefusesAnImpossibleSizeAndGoesOn) {
  run_ranks(2, [](Rank& self) {
    for (const size_t bytes : {SIZE_MAX, SIZE_MAX - 63, SIZE_MAX / 2 + 1, size_t{1} << 50}) {
      EXPECT_FAILS(self.comm.alloc(bytes), TW_OUT_OF_MEMORY);
      EXPECT_FAILS(self.comm.window(bytes), TW_OUT_OF_MEMORY);
    }
    expect_usable(self.comm);
  });
}

TEST_P(Memory, HeldResultsNeverChangeEvenPastClose) {
  run_ranks(GetParam(), [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    std::deque<Exchange> held;
    for (int number = 0; number < 50; ++number) {
      held.emplace_back(self.comm, ep, Round({}, number, self.size, number), path(number % 2))
          .dispatch()
          .combine();
    }
    for (int number = 0; number < repeats(100, 500); ++number) {
      expect_correct(self.comm, ep, Round({}, 50 + number, self.size, number % 50), path(number));
      if (number % 40 == 0) self.comm.trim();
    }
    self.comm.close();
    self.meet();
    for (const Exchange& exchange : held) exchange.check_rows();
  });
}

// Plays rounds with fresh routing, and counts the calls to malloc inside the library.
uint64_t allocations_in_rounds(const Rank& self, const ExpertParallel& ep, const Layer& layer,
                               int first_round, int rounds, int tokens) {
  uint64_t count = 0;
  const auto counted = [&](const auto& call) {
    const uint64_t before = allocations();
    call();
    count += allocations() - before;
  };
  for (int number = first_round; number < first_round + rounds; ++number) {
    Exchange exchange(self.comm, ep, Round(layer, number, self.size, tokens),
                      {path(number).places, kWeights[number / kPaths % 3]});
    counted([&] { exchange.call_dispatch(); });
    exchange.answer();
    counted([&] { exchange.call_combine(); });
    counted([&] { exchange.dispatched = {}; });
    counted([&] { std::ignore = self.comm.alloc(1000); });
    counted([&] { self.comm.barrier(); });
  }
  return count;
}

TEST_P(Memory, TheSteadyStateAsksTheSystemForNothing) {
  run_ranks(GetParam(), [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    allocations_in_rounds(self, ep, {}, 0, 60, 32);
    const uint64_t grown = self.comm.info().grow_count;

    EXPECT_EQ(allocations_in_rounds(self, ep, {}, 60, 120, 32), 0);
    EXPECT_EQ(self.comm.info().grow_count, grown);
  });
}

// The parameter is TILEWIRE_RELAY. Relaying takes room, and left alone it may begin at any time.
using EitherWay = testing::TestWithParam<const char*>;
INSTANTIATE_TEST_SUITE_P(Relay, EitherWay, testing::Values("never", "always"),
                         [](const auto& way) { return way.param; });

TEST_P(EitherWay, TheSteadyStateHoldsForLargeBatchesOnWorkers) {
  run_ranks(2, {.environment = {{"TILEWIRE_THREADS", "2"}, {"TILEWIRE_RELAY", GetParam()}}},
            [](Rank& self) {
              const Layer layer{.hidden = 1024, .top_k = 4, .dtype = TW_FLOAT32};
              const ExpertParallel ep(self.comm, layer.options());
              allocations_in_rounds(self, ep, layer, 0, 24, 256);
              const uint64_t grown = self.comm.info().grow_count;
              EXPECT_GT(grown, 0);
              EXPECT_EQ(allocations_in_rounds(self, ep, layer, 24, 24, 256), 0);
              EXPECT_EQ(self.comm.info().grow_count, grown);
            });
}

TEST(SteadyState, HoldsForPutsAndSignals) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer has its own allocator";
  run_ranks(2, [](Rank& self) {
    const uint64_t at_start = allocations();
    const Window window = self.comm.window(8);
    const uint64_t before = allocations();
    EXPECT_GT(before, at_start) << "the counter does not see the library";
    for (uint64_t count = 1; count <= 1000; ++count) {
      window.put_signal(1 - self.rank, 0, &count, 8);
      window.wait(1 - self.rank, count);
    }
    EXPECT_EQ(allocations(), before);
  });
}

TEST_P(EitherWay, MaxTokensReservesRoomForTheFirstRound) {
  run_ranks(2, {.environment = {{"TILEWIRE_RELAY", GetParam()}}}, [](Rank& self) {
    const Layer layer{.hidden = 4096, .top_k = 4, .max_tokens = 256};
    const ExpertParallel ep(self.comm, layer.options());
    const uint64_t grown = self.comm.info().grow_count;
    expect_correct(self.comm, ep, Round(layer, 0, 2, 256), {.places = {Place::kOverRows}});
    EXPECT_EQ(self.comm.info().grow_count, grown);
  });
}

TEST(Staging, TakesAtMostOneCopyOfTheInputAndOfThePartialSums) {
  run_ranks(2, [](Rank& self) {
    const Layer layer{.hidden = 2048, .top_k = 8, .dtype = TW_FLOAT32};
    const ExpertParallel ep(self.comm, layer.options());
    Exchange exchange(self.comm, ep, Round(layer, 0, 2, 512), path(1));
    exchange.dispatch().combine();
    const auto rows = static_cast<size_t>(exchange.y.rows * exchange.y.row_stride);
    const size_t input = 512 * exchange.y.row_stride;
    EXPECT_LE(self.comm.info().used_bytes, rows + 2 * input);
  });
}

// The bytes of shared memory that the system holds for this process.
size_t resident() { return status_bytes("RssShmem"); }

TEST(Cache, KeepsFreeBlocksUntilTrimGivesThemBack) {
  run_ranks(1, [](Rank& self) {
    const size_t before = resident();
    const uint64_t used = self.comm.info().used_bytes;
    Buffer buffer = self.comm.alloc(32 * kMiB);
    fill_pattern(buffer.data(), 0, 32 * kMiB);
    EXPECT_GE(self.comm.info().used_bytes, used + 32 * kMiB);
    buffer.reset();
    EXPECT_EQ(self.comm.info().used_bytes, used);
    EXPECT_GE(self.comm.info().cached_bytes, 32 * kMiB);
    EXPECT_GE(resident(), before + 30 * kMiB);

    const uint64_t grown = self.comm.info().grow_count;
    std::ignore = self.comm.alloc(32 * kMiB);
    EXPECT_EQ(self.comm.info().grow_count, grown);

    self.comm.trim();
    EXPECT_LT(self.comm.info().cached_bytes, 4 * kMiB);
    EXPECT_LT(resident(), before + 4 * kMiB);
    expect_usable(self.comm);
  });
}

TEST(Cache, StaysWithinItsLimit) {
  run_ranks(2, {.environment = {{"TILEWIRE_CACHE_LIMIT", "8M"}}}, [](Rank& self) {
    const size_t before = resident();
    std::vector<Buffer> buffers(16);
    for (Buffer& buffer : buffers) {
      buffer = self.comm.alloc(4 * kMiB);
      fill_pattern(buffer.data(), 0, 4 * kMiB);
    }
    for (Buffer& buffer : buffers) {
      buffer.reset();
      EXPECT_LE(self.comm.info().cached_bytes, 8 * kMiB);
    }
    EXPECT_LT(resident(), before + 12 * kMiB);
  });
}

TEST(Cache, MayBeOff) {
  run_ranks(3, {.environment = {{"TILEWIRE_CACHE_LIMIT", "0"}}}, [](Rank& self) {
    for (int number = 0; number < 8; ++number) {
      expect_correct(self.comm, Round({.hidden = 4096}, number, 3, 32 << number % 3), path(number));
    }
    EXPECT_LT(self.comm.info().cached_bytes, 4 * kMiB);
  });
}

TEST_P(Memory, RunningOutOnOneRankFailsTheCallOnAllAndHarmsNothing) {
  run_ranks(GetParam(), {.environment = {{"TILEWIRE_MEMORY_LIMIT", "24M"}}}, [](Rank& self) {
    const Comm& comm = self.comm;
    const Buffer ballast = comm.alloc(self.rank == 0 ? 12 * kMiB : 0);
    const Layer layer{.hidden = 4096, .dtype = TW_FLOAT32};
    const ExpertParallel ep(comm, layer.options());
    EXPECT_FAILS(comm.window(13 * kMiB), TW_OUT_OF_MEMORY, "TILEWIRE_MEMORY_LIMIT");

    std::vector<std::unique_ptr<Exchange>> held;
    const auto hold_more = [&] {
      for (int number = 0; number < 100; ++number) {
        auto exchange =
            std::make_unique<Exchange>(comm, ep, Round(layer, number, self.size), path(1));
        exchange->call_dispatch();
        held.push_back(std::move(exchange));
      }
    };
    EXPECT_FAILS(hold_more(), TW_OUT_OF_MEMORY, "rank 0");
    EXPECT_GE(held.size(), 4);
    for (const auto& exchange : held) exchange->check_rows();

    held.resize(1);
    held[0]->answer();
    held[0]->combine();
    expect_usable(comm);
  });
}

TEST(Limit, ReachedByPartialSumsFailsCombineOnAllOrNone) {
  const Shared<std::array<std::atomic<tw_status>, 2>> statuses;
  run_ranks(2, {.environment = {{"TILEWIRE_MEMORY_LIMIT", "16M"}}}, [&](Rank& self) {
    const Layer layer{.hidden = 8192};
    const ExpertParallel ep(self.comm, layer.options());
    Exchange exchange(self.comm, ep, Round(layer, 0, 2), path(1));
    exchange.dispatch();
    std::vector<Buffer> all_the_rest;
    while (self.rank == 1 && STATUS_OF(all_the_rest.push_back(self.comm.alloc(4096))) == TW_OK) {
    }
    const tw_status status = (*statuses)[self.rank] = STATUS_OF(exchange.call_combine());
    EXPECT_TRUE(status == TW_OK || status == TW_OUT_OF_MEMORY) << tw_last_error();
    self.meet();
    EXPECT_EQ((*statuses)[0], (*statuses)[1]);
    all_the_rest.clear();
    exchange.combine();
  });
}

}  // namespace
}  // namespace tilewire::test
