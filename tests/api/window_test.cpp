// Symmetric memory, puts, gets and signals.
#include <algorithm>
#include <limits>
#include <thread>

#include "support/support.hpp"
#include "support/tripwire.hpp"

namespace tilewire::test {
namespace {

using Windows = RankCounts;
FOR_RANK_COUNTS(Windows, 1, 2, 3, 8);

bool is_zero(const void* data, size_t bytes) {
  return std::ranges::all_of(std::span(static_cast<const char*>(data), bytes),
                             [](char byte) { return byte == 0; });
}

TEST_P(Windows, StartZeroedEvenInRecycledMemory) {
  run_ranks(GetParam(), [](Rank& self) {
    for (int life = 0; life < 6; ++life) {
      fill_pattern(self.comm.alloc(10'000).data(), life, 10'000);
      const Window window = self.comm.window(10'000, 3);
      EXPECT_TRUE(is_zero(window.data(), 10'000));
      EXPECT_EQ(window.wait(TW_ANY_PEER, 0, 2), 0);
      self.comm.barrier();
      fill_pattern(window.data(), life, 10'000);
      window.signal((self.rank + 1) % self.size, 2);
    }
  });
}

TEST_P(Windows, ShowEveryRanksPutsAfterABarrier) {
  run_ranks(GetParam(), [](Rank& self) {
    // Each part is 1 MiB of random bits or more, at an odd offset.
    constexpr size_t kPart = kMiB + 1;
    const Window window = self.comm.window(self.size * kPart);
    for (int peer = 0; peer < self.size; ++peer) {
      window.put(peer, self.rank * kPart, pattern(noise(self.rank, peer), kPart).data(), kPart);
    }
    self.comm.barrier();
    std::vector<std::byte> got(kPart);
    const int next = (self.rank + 1) % self.size;
    for (int peer = 0; peer < self.size; ++peer) {
      EXPECT_TRUE(has_pattern(window.data<char>() + peer * kPart, noise(peer, self.rank), kPart));
      window.get(next, peer * kPart, got.data(), kPart);
      EXPECT_TRUE(has_pattern(got.data(), noise(peer, next), kPart));
    }
  });
}

TEST_P(Windows, CountEachSignalOfEachPeerApart) {
  run_ranks(GetParam(), [](Rank& self) {
    const Window window = self.comm.window(0, 1024);
    const auto count = [](int from, int to, int signal) { return noise(from, to, signal) % 5; };
    for (const int signal : {0, 1, 1023}) {
      for (int peer = 0; peer < self.size; ++peer) {
        for (uint64_t sent = 0; sent < count(self.rank, peer, signal); ++sent)
          window.signal(peer, signal);
      }
      self.comm.barrier();
      uint64_t total = 0;
      for (int peer = 0; peer < self.size; ++peer) {
        EXPECT_EQ(window.wait(peer, 0, signal), count(peer, self.rank, signal));
        total += count(peer, self.rank, signal);
      }
      EXPECT_EQ(window.wait(TW_ANY_PEER, total, signal), total);
    }
  });
}

TEST_P(Windows, WakeAWaitForAnyPeerOnlyAtTheSum) {
  run_ranks(GetParam(), [](Rank& self) {
    const Window window = self.comm.window(self.size * sizeof(int));
    std::this_thread::sleep_for(self.rank * 10ms);
    const int value = 100 + self.rank;
    window.put_signal(0, self.rank * sizeof(int), &value, sizeof(int));
    if (self.rank != 0) return;
    EXPECT_EQ(window.wait(TW_ANY_PEER, self.size), self.size);
    for (int peer = 0; peer < self.size; ++peer) EXPECT_EQ(window.data<int>()[peer], 100 + peer);
  });
}

TEST(Window, ASeenSignalImpliesItsWholeBlock) {
  run_ranks(3, [](Rank& self) {
    // Each writer has a ring of slots at the reader, and the reader's signals are its credits.
    constexpr size_t kSlot = 64 * kKiB;
    constexpr int kSlots = 8;
    const Window window = self.comm.window(2 * kSlots * kSlot);
    const auto offset = [](int writer, int block) {
      return (writer * kSlots + block % kSlots) * kSlot;
    };
    const auto bytes = [](int writer, int block) {
      return noise(writer, block) % (kSlot + 1) >> block % 17;
    };
    for (int block = 0; block < repeats(10'000, 100'000); ++block) {
      if (self.rank < 2) {
        const auto data = pattern(noise(self.rank, block), bytes(self.rank, block));
        window.wait(2, std::max(block + 1 - kSlots, 0));
        window.put_signal(2, offset(self.rank, block), data.data(), data.size());
        continue;
      }
      for (int writer = 0; writer < 2; ++writer) {
        window.wait(writer, block + 1);
        ASSERT_TRUE(has_pattern(window.data<char>() + offset(writer, block), noise(writer, block),
                                bytes(writer, block)))
            << "block " << block << " of rank " << writer;
        window.signal(writer);
      }
    }
    self.comm.barrier();
  });
}

TEST(Window, LosesNoSignalAmongManyThreads) {
  run_ranks(2, [](Rank& self) {
    constexpr int kThreads = 4;
    constexpr int kEach = 20'000;
    const Window window = self.comm.window(0);
    std::vector<std::jthread> threads(kThreads);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int sent = 0; sent < kEach; ++sent) window.signal(1 - self.rank);
        EXPECT_EQ(window.wait(1 - self.rank, kThreads * kEach), kThreads * kEach);
      });
    }
    // One-sided calls may overlap collective ones.
    expect_usable(self.comm);
  });
}

TEST(Window, RefusesWhatIsOutOfRangeAndChangesNothing) {
  run_ranks(2, [](Rank& self) {
    const Window window = self.comm.window(100, 2);
    const int peer = 1 - self.rank;
    std::vector<std::byte> bytes = pattern(0, 101);
    constexpr size_t kHuge = std::numeric_limits<size_t>::max();
    const std::pair<size_t, size_t> ranges[] = {
        {0, 101}, {100, 1}, {101, 0}, {kHuge, 2}, {2, kHuge}};
    for (const auto& range : ranges) {
      const size_t offset = range.first;
      const size_t length = range.second;
      EXPECT_FAILS(window.put(peer, offset, bytes.data(), length), TW_INVALID_ARGUMENT, "100");
      EXPECT_FAILS(window.put_signal(peer, offset, bytes.data(), length), TW_INVALID_ARGUMENT,
                   "100");
      EXPECT_FAILS(window.get(peer, offset, bytes.data(), length), TW_INVALID_ARGUMENT, "100");
    }
    for (const int bad : {-2, 2}) {
      const std::string number = std::to_string(bad);
      EXPECT_FAILS(window.put(bad, 0, bytes.data(), 1), TW_INVALID_ARGUMENT, number);
      EXPECT_FAILS(window.get(bad, 0, bytes.data(), 1), TW_INVALID_ARGUMENT, number);
      EXPECT_FAILS(window.signal(bad), TW_INVALID_ARGUMENT, number);
      EXPECT_FAILS(window.wait(bad, 0), TW_INVALID_ARGUMENT, number);
      EXPECT_FAILS(window.signal(peer, bad), TW_INVALID_ARGUMENT, "signal", number);
      EXPECT_FAILS(window.put_signal(peer, 0, bytes.data(), 1, bad), TW_INVALID_ARGUMENT, "signal",
                   number);
      EXPECT_FAILS(window.wait(peer, 0, bad), TW_INVALID_ARGUMENT, "signal", number);
    }
    EXPECT_FAILS(window.signal(TW_ANY_PEER), TW_INVALID_ARGUMENT);
    EXPECT_FAILS(window.wait(peer, 0, 0, -1ms), TW_INVALID_ARGUMENT, "timeout");
    EXPECT_FAILS(window.put(peer, 0, nullptr, 1), TW_INVALID_ARGUMENT, "NULL");
    EXPECT_FAILS(window.get(peer, 0, nullptr, 1), TW_INVALID_ARGUMENT, "NULL");
    window.put(peer, 100, nullptr, 0);

    self.comm.barrier();
    EXPECT_TRUE(is_zero(window.data(), 100));
    EXPECT_TRUE(has_pattern(bytes.data(), 0, bytes.size()));
    EXPECT_EQ(window.wait(peer, 0), 0);
  });
}

TEST(Window, AWaitThatTimesOutBreaksNothing) {
  run_ranks(2, [](Rank& self) {
    const Window window = self.comm.window(0);
    EXPECT_FAILS(window.wait(1 - self.rank, 1, 0, 20ms), TW_TIMEOUT);
    EXPECT_FAILS(window.wait(TW_ANY_PEER, UINT64_MAX, 0, 20ms), TW_TIMEOUT);
    expect_usable(self.comm);
    window.signal(1 - self.rank);
    EXPECT_OK(tw_wait(window.handle(), 1 - self.rank, 0, 1, INT64_MAX, nullptr));
  });
}

TEST(Window, DestroyedEarlyIsNotRecycledWhileAPeerCanStillPut) {
  run_ranks(2, [](Rank& self) {
    constexpr size_t kBytes = 100 * kKiB;
    Window window = self.comm.window(kBytes);
    std::vector<Buffer> later;
    if (self.rank == 0) window.reset();
    expect_usable(self.comm);
    self.comm.trim();
    for (int index = 0; index < 16; ++index) {
      fill_pattern(later.emplace_back(self.comm.alloc(kBytes)).data(), index, kBytes);
    }
    self.comm.barrier();
    if (self.rank == 1) {
      std::vector<std::byte> bytes = pattern(99, kBytes);
      window.put_signal(0, 0, bytes.data(), kBytes);
      bytes.assign(kBytes, {});
      window.get(0, 0, bytes.data(), kBytes);
      EXPECT_TRUE(has_pattern(bytes.data(), 99, kBytes));
    }
    self.comm.barrier();
    for (int index = 0; index < 16; ++index)
      EXPECT_TRUE(has_pattern(later[index].data(), index, kBytes));
  });
}

TEST(Window, IsRecycledOnceEveryRankHasDestroyedIt) {
  run_ranks(3, [](Rank& self) {
    for (int life = 0; life < 100; ++life) {
      const Window window = self.comm.window(kMiB);
      window.signal((self.rank + 1) % 3);
    }
    const tw_comm_info info = self.comm.info();
    EXPECT_LT(info.used_bytes + info.cached_bytes, 16 * kMiB);
  });
}

TEST(Window, DataOutlivesTheWindowAndTheCommunicatorThroughABuffer) {
  run_ranks(2, [](Rank& self) {
    Window window = self.comm.window(5000);
    tw_buffer handle{};
    void* data = nullptr;
    EXPECT_OK(tw_window_data(window.handle(), &handle, &data));
    const Buffer buffer(handle, data);
    window.put(1 - self.rank, 0, pattern(self.rank, 5000).data(), 5000);
    window.reset();
    for (int life = 0; life < 4; ++life) fill_pattern(self.comm.window(5000).data(), 7, 5000);
    self.comm.close();
    EXPECT_TRUE(has_pattern(data, 1 - self.rank, 5000));
  });
}

TEST(Window, IsRecycledByTheNextAllocationOnceAllHaveDestroyedIt) {
  run_ranks(2, {.environment = {{"TILEWIRE_MEMORY_LIMIT", "64M"}}}, [](Rank& self) {
    Window window = self.comm.window(48 * kMiB);
    if (self.rank == 0) window.reset();
    self.meet();
    window.reset();
    self.meet();
    EXPECT_TRUE(self.comm.alloc(48 * kMiB));
  });
}

TEST(Window, IsNotRecycledUnderThePutOfAPeerThatHasClosed) {
  constexpr int64_t kBytes = 4 * kMiB;
  run_ranks(2, [](Rank& self) {
    Window window = self.comm.window(kBytes);
    if (self.rank == 1) {
      const std::vector<int32_t> ones(kBytes / 4, 1);
      set_tripwire(tw_matrix_of(ones.data(), TW_INT32, 1, kBytes / 4), [&] {
        self.comm.close();
        self.meet();
        self.meet();
      });
      window.put(0, 0, ones.data(), kBytes);
      self.meet();
      return;
    }
    window.reset();
    self.meet();
    const Buffer buffer = self.comm.alloc(kBytes);
    std::fill_n(buffer.data<char>(), kBytes, 0);
    self.meet();
    self.meet();
    EXPECT_TRUE(is_zero(buffer.data(), kBytes));
  });
}

}  // namespace
}  // namespace tilewire::test
