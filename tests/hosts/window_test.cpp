// One-sided calls, copies and users' kernels between hosts.
#include <thread>

#include "hosts/common.hpp"
#include "sim/script.hpp"
#include "support/allocations.hpp"
#include "tilewire/kernels/queue_pair.hpp"

namespace tilewire::test {
namespace {

TEST(FarWindow, CarriesAnyLengthBothWaysBetweenAllPairs) {
  for (const Hosts& hosts : {Hosts::blocks({1, 2, 3}), Hosts::interleaved(2, 4)}) {
    run_on(hosts, [&](Rank& self) {
      constexpr size_t kLane = 3 * kMiB;
      const Window window = self.comm.window(self.size * kLane);
      for (const size_t bytes : {size_t{1}, 9 * kKiB + 3, 256 * kKiB, kLane - 7}) {
        for (int peer = 0; peer < self.size; ++peer) {
          const auto block = pattern(noise(bytes, self.rank, peer), bytes);
          window.put_signal(peer, self.rank * kLane + 7, block.data(), bytes);
        }
        self.comm.barrier();
        const int next = (self.rank + 1) % self.size;
        std::vector<std::byte> read(bytes);
        for (int source = 0; source < self.size; ++source) {
          const size_t offset = source * kLane + 7;
          EXPECT_TRUE(
              has_pattern(window.data<char>() + offset, noise(bytes, source, self.rank), bytes));
          window.get(next, offset, read.data(), bytes);
          EXPECT_TRUE(has_pattern(read.data(), noise(bytes, source, next), bytes));
        }
        self.comm.barrier();
      }
    });
  }
}

// The writer's link is slow and the reader's is not, so the barrier's notices outrun the put.
TEST(FarWindow, ShowsAPutToAThirdRankAfterABarrier) {
  Hosts hosts = Hosts::blocks({1, 2});
  hosts.mbit_per_s = 400;
  run_on(hosts, [](Rank& self) {
    constexpr size_t kBytes = 4 * kMiB;
    const Window window = self.comm.window(kBytes);
    for (int round = 0; round < 3; ++round) {
      if (self.rank == 0) window.put(1, 0, pattern(round, kBytes).data(), kBytes);
      self.comm.barrier();
      if (self.rank == 2) {
        std::vector<std::byte> read(kBytes);
        window.get(1, 0, read.data(), kBytes);
        EXPECT_TRUE(has_pattern(read.data(), round, kBytes));
      }
      self.comm.barrier();
    }
  });
}

TEST(FarWindow, ServesARankThatMakesNoCallAndCostsNothingWhenIdle) {
  const Flag done;
  run_on(two_hosts(), [&](Rank& self) {
    constexpr size_t kBytes = 16 * kMiB;
    const Window window = self.comm.window(kBytes);
    const char* own = window.data<char>();
    if (self.rank == 0) {
      window.put(1, 0, pattern(1, kBytes).data(), kBytes);
      std::vector<std::byte> read(kBytes);
      window.get(1, 0, read.data(), kBytes);
      EXPECT_TRUE(has_pattern(read.data(), 1, kBytes));
      *done = true;
    } else {
      await(done);
      EXPECT_TRUE(has_pattern(own, 1, kBytes));
    }
    self.comm.barrier();
    const double before_ms = cpu_ms();
    std::this_thread::sleep_for(300ms);
    EXPECT_LT(cpu_ms() - before_ms, allowance_ms(1));
  });
}

TEST(FarWindow, AllocatesNothingInTheSteadyState) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer has its own allocator";
  run_on(two_hosts(), [](Rank& self) {
    std::vector<char> block(256 * kKiB);
    const Window window = self.comm.window(block.size());
    uint64_t round = 0;
    // Pools grow to the most that was ever in flight, which timing decides.
    bool steady = false;
    for (int attempt = 0; attempt < 5; ++attempt) {
      const uint64_t before = allocations();
      for (int i = 0; i < 50; ++i) {
        window.put_signal(1 - self.rank, 0, block.data(), block.size());
        window.wait(1 - self.rank, ++round);
        window.get(1 - self.rank, 0, block.data(), block.size());
        self.comm.barrier();
      }
      steady |= allocations() == before;
    }
    EXPECT_TRUE(steady);
  });
}

TEST(FarWindow, ADeferredTaskEndsOnASignalFromAnotherHost) {
  run_on(Hosts::blocks({1, 1, 1}), [](Rank& self) {
    constexpr size_t kBlock = 100;
    constexpr int kRounds = 100;
    const int previous = (self.rank + self.size - 1) % self.size;
    const Window window = self.comm.window(kRounds * kBlock);
    const Scheduler scheduler(self.comm);
    int checked = 0;
    for (int round = 0; round < kRounds; ++round) {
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
    EXPECT_EQ(checked, kRounds);
  });
}

TEST(FarCopy, RunsInOrderAmongNearOnesAndHasLandedWhenItEnds) {
  const Flag ended;
  run_on(Hosts::blocks({2, 1, 1}), [&](Rank& self) {
    constexpr size_t kBytes = 5 * kMiB + 3;
    const Window window = self.comm.window(2 * kBytes);
    const char* own = window.data<char>();
    if (self.rank == 0) {
      const auto block = pattern(7, kBytes);
      std::vector<std::byte> back(kBytes);
      const Event earlier = self.comm.copy(window.at(1), block.data(), kBytes);
      const tw_transfer chain[] = {{window.at(2), window.at(1), kBytes},
                                   {window.at(3), window.at(2), kBytes},
                                   {window.at(0), window.at(3), kBytes},
                                   {tw_at_address(back.data()), window.at(0), kBytes},
                                   {window.at(2, kBytes), tw_at_address(back.data()), kBytes}};
      self.comm.copy(chain, std::size(chain)).wait();
      *ended = true;
      EXPECT_FAILS(self.comm.copy(window.at(2, 1), window.at(2), 2), TW_INVALID_ARGUMENT,
                   "overlap");
    }
    await(ended);
    EXPECT_TRUE(has_pattern(own + (self.rank == 2 ? kBytes : 0), 7, kBytes));
    self.comm.barrier();
  });
}

TEST(FarKernel, PutsAndSignalsButHasNoPointer) {
  run_on(Hosts::interleaved(2, 4), [](Rank& self) {
    constexpr size_t kPiece = 100 * kKiB;
    constexpr size_t kBytes = 200 * kPiece;  // more than the network lets a kernel have in flight
    const Window window = self.comm.window(kBytes);
    const auto block = pattern(self.rank, kBytes);
    const uint32_t next = (self.rank + 1) % self.size;
    const uint32_t previous = (self.rank + self.size - 1) % self.size;
    run_script(self.comm, window, [&, sent = size_t{0}](auto& core, KernelWindow& part) mutable {
      if (sent == kBytes) return part.arrived(core, previous, 0, 1) ? Step::kDone : Step::kBlocked;
      EXPECT_EQ(part.data(next), nullptr);
      EXPECT_NE(part.data((next + 1) % part.size()), nullptr);
      part.put(core, next, sent, block.data() + sent, kPiece);
      sent += kPiece;
      if (sent == kBytes) part.signal(core, next, 0);
      return Step::kAdvanced;
    });
    EXPECT_TRUE(has_pattern(window.data(), previous, kBytes));
  });
}

// Each length is written over the one before, so only the order of the writes gives the result.
TEST(FarQueuePair, LendsAnyLengthInOrderEagerlyOrByRendezvous) {
  for (const char* rendezvous : {"0", "1"}) {
    const JobOptions options{
        .environment = {{"TILEWIRE_TEST_RENDEZVOUS", rendezvous}, {"UCX_RNDV_THRESH", "4k"}}};
    run_on(two_hosts(), options, [](Rank& self) {
      static constexpr std::array kLengths{9 * kMiB + 1, 256 * kKiB, 70 * kKiB,
                                           5 * kKiB,     size_t{9},  size_t{0}};
      const Window window = self.comm.window(kLengths[0]);
      const uint32_t peer = 1 - self.rank;
      std::vector<Buffer> sources;
      std::vector<std::byte> expected(kLengths[0]);
      for (const size_t bytes : kLengths) {
        sources.push_back(self.comm.alloc(bytes));
        fill_pattern(sources.back().data(), noise(self.rank, bytes), bytes);
        fill_pattern(expected.data(), noise(peer, bytes), bytes);
      }
      run_script(self.comm, window,
                 [&, queue = kernels::QueuePair(self.comm.queue_pairs(), 0), posted = size_t{0}](
                     auto& core, KernelWindow& part) mutable {
                   for (; posted < kLengths.size(); ++posted) {
                     EXPECT_TRUE(queue.post(core, {.peer = peer,
                                                   .offset = part.data_offset(peer),
                                                   .source = sources[posted].data(),
                                                   .bytes = kLengths[posted],
                                                   .word = part.signal_offset(peer, 0),
                                                   .value = part.next_signal(core, peer, 0)}));
                   }
                   return queue.quiet(core) && part.arrived(core, peer, 0, kLengths.size())
                              ? Step::kDone
                              : Step::kBlocked;
                 });
      EXPECT_TRUE(std::ranges::equal(expected, std::span(window.data<std::byte>(), kLengths[0])));
    });
  }
}

}  // namespace
}  // namespace tilewire::test
