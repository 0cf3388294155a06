// Kernels that use queue pairs: on shared memory, between hosts, and on sim.
#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <thread>
#include <vector>

#include "sim/script.hpp"
#include "support/sim.hpp"
#include "support/support.hpp"
#include "tilewire/kernels/packed.hpp"
#include "tilewire/kernels/queue_pair.hpp"

namespace tilewire::test {
namespace {

using kernels::QueuePair;
using kernels::RemoteWrite;

// Each core sends `letters` to every rank, itself too, through a few slots that it refills. It
// copies out each letter that it gets as soon as the signal says so.
struct Post {
  uint32_t cores = 2;
  uint32_t letters = 12;
  uint32_t slots = 3;
  uint32_t batch = 1;    // letters under a doorbell
  bool notifies = true;  // If not, one plain signal follows them all.
  size_t most_bytes = 1500;

  [[nodiscard]] size_t bytes(uint32_t letter) const {
    return letter % 5 == 4 ? 0 : 1 + (noise(letter) % most_bytes);
  }
};

class Postman {
 public:
  // `written` and `read` have a place for each core, rank and letter. So has the window, and after
  // those come the slots.
  Postman(const Post& post, tw_queue_view queues, uint64_t round, const char* written, char* read)
      : post_(post), queues_(queues), round_(round), written_(written), read_(read) {}

  static size_t place(const Post& post, uint32_t ranks, uint32_t core, uint32_t rank,
                      uint32_t letter) {
    return ((((size_t{core} * ranks) + rank) * post.letters) + letter) * post.most_bytes;
  }

  template <class Core>
  Step operator()(Core& core, const KernelWindow& window) {
    if (!std::exchange(started_, true)) {
      // Each round, a queue pair passes to another core.
      queue_ = QueuePair(queues_, (core.index() + round_) % core.count());
    }
    if (!send(core, window)) return Step::kBlocked;
    for (; received_ < window.size() * post_.letters; ++received_) {
      const uint32_t source = received_ % window.size();
      const uint32_t letter = received_ / window.size();
      const uint64_t count = post_.notifies ? (round_ * post_.letters) + letter + 1 : round_ + 1;
      if (!window.arrived(core, source, core.index(), count)) return Step::kBlocked;
      const size_t offset = place(post_, window.size(), core.index(), source, letter);
      core.copy(read_ + offset, window.data(window.rank()) + offset, post_.bytes(letter));
    }
    core.drain();
    return Step::kDone;
  }

 private:
  template <class Core>
  bool send(Core& core, const KernelWindow& window) {
    const uint32_t ranks = window.size();
    for (; sent_ < ranks * post_.letters; ++sent_) {
      uint64_t& ticket = tickets_.at(sent_ % post_.slots);
      if (!filled_) {
        if (sent_ >= post_.slots && post_.batch > post_.slots) queue_.ring(core);
        if (!queue_.done(core, ticket)) return false;
        fill(core, window);
      }
      if (!queue_.post(core, write_)) return false;
      filled_ = false;
      ticket = queue_.posted();
      if ((sent_ + 1) % post_.batch == 0) queue_.ring(core);
    }
    if (!queue_.quiet(core)) return false;
    for (; !post_.notifies && signalled_ < ranks; ++signalled_) {
      window.signal(core, signalled_, core.index());
    }
    return true;
  }

  template <class Core>
  void fill(Core& core, const KernelWindow& window) {
    const uint32_t ranks = window.size();
    const uint32_t peer = sent_ % ranks;
    const uint32_t letter = sent_ / ranks;
    const size_t slot = (core.index() * post_.slots) + (sent_ % post_.slots);
    char* source = window.data(window.rank()) + place(post_, ranks, post_.cores, 0, slot);
    core.copy(source, written_ + place(post_, ranks, core.index(), peer, letter),
              post_.bytes(letter));
    core.drain();
    write_ = {peer,
              window.data_offset(peer) + place(post_, ranks, core.index(), window.rank(), letter),
              source, post_.bytes(letter)};
    if (post_.notifies) {
      write_.word = window.signal_offset(peer, core.index());
      write_.value = window.next_signal(core, peer, core.index());
    }
    filled_ = true;
  }

  Post post_;
  tw_queue_view queues_;
  uint64_t round_;
  const char* written_;
  char* read_;
  QueuePair queue_;
  RemoteWrite write_{};
  std::array<uint64_t, 400> tickets_{};
  uint32_t sent_ = 0;
  uint32_t signalled_ = 0;
  uint32_t received_ = 0;
  bool started_ = false;
  bool filled_ = false;
};

void exchange_letters(Rank& self, const Post& post) {
  const size_t bytes = Postman::place(post, self.size, post.cores, 0, 0);
  const Window window = self.comm.window(bytes + (post.most_bytes * post.cores * post.slots),
                                         static_cast<int>(post.cores));
  const tw_queue_view queues = self.comm.queue_pairs(static_cast<int>(post.cores));
  std::vector<char> written(bytes);
  std::vector<char> read(bytes);
  const auto for_each_letter = [&](auto action) {
    for (uint32_t core = 0; core < post.cores; ++core) {
      for (int peer = 0; peer < self.size; ++peer) {
        for (uint32_t letter = 0; letter < post.letters; ++letter) {
          action(Postman::place(post, self.size, core, peer, letter), core, peer, letter);
        }
      }
    }
  };
  for (uint64_t round = 0; round < 3; ++round) {
    for_each_letter([&](size_t place, uint32_t core, int peer, uint32_t letter) {
      fill_pattern(&written[place], noise(round, core, self.rank, peer, letter),
                   post.bytes(letter));
    });
    run_script(self.comm, window, Postman(post, queues, round, written.data(), read.data()),
               {.cores = static_cast<int>(post.cores)});
    for_each_letter([&](size_t place, uint32_t core, int peer, uint32_t letter) {
      ASSERT_TRUE(has_pattern(&read[place], noise(round, core, peer, self.rank, letter),
                              post.bytes(letter)))
          << "round " << round << ", core " << core << ", letter " << letter << " from " << peer;
    });
  }
}

const std::array<Post, 4> kPosts = {{
    {},
    {.slots = 40, .batch = 7},
    {.batch = 4, .notifies = false},
    {.cores = 1, .letters = 130, .slots = 400, .batch = 1000, .most_bytes = 40},  // fills any ring
}};

void exchange_all(Rank& self) {
  for (const Post& post : kPosts) exchange_letters(self, post);
}

// The doorbells' 32 bits wrap, and ranks have their two cores on any machine.
Environment wrapping() {
  return {{"TILEWIRE_COUNTER_START", "4294967280"}, {"TILEWIRE_THREADS", "2"}};
}

TEST(QueuePairs, CarryAnyLengthBetweenAllRanksOfAHost) {
  for (const int ranks : {1, 3}) run_ranks(ranks, {.environment = wrapping()}, exchange_all);
}

TEST(QueuePairs, CarryAnyLengthBetweenHosts) {
  run_ranks(3, {.environment = wrapping(), .hosts = Hosts::blocks({1, 2})}, [](Rank& self) {
    exchange_all(self);
    exchange_letters(self, {.letters = 4, .slots = 2, .most_bytes = 2 * kMiB});
  });
}

TEST(QueuePairs, CarryAnyLengthOnSim) {
  for (int seed = 0; seed < (full() ? 60 : 4); ++seed) {
    run_ranks(1 + (seed % 3), on_sim(seed, seed % 2 == 0 ? wrapping() : Environment{}),
              exchange_all);
  }
}

TEST(QueuePairs, NeedEveryWriteBackAndWait) {
  const auto scenario = [](Post post) {
    return Scenario{2, [post](Rank& self) { exchange_letters(self, post); }};
  };
  const std::set<std::string> guards = expect_every_guard_matters(
      {scenario({.cores = 1, .letters = 40, .slots = 80}), scenario({.cores = 1, .slots = 1})},
      {"queue_test.cpp", "queue_formats.hpp"});
  EXPECT_GE(guards.size(), 7U);
}

TEST(QueuePairs, AreMadeOnRequestFromAnyThreadAndEarlierViewsStay) {
  run_ranks(1, [](Rank& self) {
    tw_queue_view view{};
    EXPECT_OK(tw_queue_pairs(self.comm.handle(), 0, &view));
    EXPECT_EQ(view.count, 1U);
    EXPECT_EQ(view.whole_bytes, 0U);
    const std::jthread other([&] { EXPECT_EQ(self.comm.queue_pairs(700).count, 700U); });
    EXPECT_EQ(self.comm.queue_pairs(1024).queues, view.queues);
    EXPECT_FAILS(self.comm.queue_pairs(1025), TW_INVALID_ARGUMENT, "1025", "1024");
    EXPECT_FAILS(self.comm.queue_pairs(-1), TW_INVALID_ARGUMENT, "-1");
    EXPECT_FAILS(tw_queue_pairs(self.comm.handle(), 1, nullptr), TW_INVALID_ARGUMENT, "view");
  });
}

// Runs `start(core, queue, window)` as a kernel's first step, and then `rest` until it is true.
template <class Start, class Rest>
void run_queue(const Rank& self, const Window& window, Start start, Rest rest) {
  run_script(self.comm, window,
             [start, rest, queue = QueuePair(self.comm.queue_pairs(), 0), started = false](
                 auto& core, const KernelWindow& w) mutable {
               if (!std::exchange(started, true)) start(core, queue, w);
               return rest(core, queue, w) ? Step::kDone : Step::kBlocked;
             });
}

constexpr auto kQuiet = [](auto& core, QueuePair& queue, const KernelWindow& /*window*/) {
  return queue.quiet(core);
};

TEST(QueuePairs, AFailedLaunchSendsNothingMoreOfItsSourcesToAnotherHost) {
  static constexpr size_t kBytes = 32 * kMiB;  // far more than sockets hold
  Hosts hosts = Hosts::blocks({1, 1});
  hosts.mbit_per_s = 1000;
  const Flag reused;
  run_ranks(2, {.hosts = hosts}, [&](Rank& self) {
    const Window window = self.comm.window(kBytes);
    char* const data = window.data<char>();
    std::fill_n(data, kBytes, self.rank == 0 ? 'a' : '.');
    const auto start = [&](auto& core, QueuePair& queue, const KernelWindow& w) {
      if (w.rank() == 1) return;
      EXPECT_TRUE(queue.post(core, {1, w.data_offset(1), data, kBytes}));
      queue.ring(core);
      self.comm.abort();
    };
    const auto never = [](auto& /*core*/, QueuePair& /*queue*/, auto& /*window*/) { return false; };
    EXPECT_NE(STATUS_OF(run_queue(self, window, start, never)), TW_OK);
    if (self.rank == 0) {
      std::fill_n(data, kBytes, 'x');
      *reused = true;
    } else {
      await(reused);
      std::this_thread::sleep_for(100ms);
      EXPECT_EQ(std::memchr(data, 'x', kBytes), nullptr);
    }
    self.meet();
  });
}

TEST(QueuePairs, AWriteOutsideTheArenasIsAFaultThatPeersHearOf) {
  const char elsewhere = 0;
  for (const JobOptions& options : {JobOptions{}, on_sim(0)}) {
    for (int mistake = 0; mistake < 4; ++mistake) {
      run_ranks(2, options, [&](Rank& self) {
        const Window window = self.comm.window(64);
        const auto start = [&](auto& core, QueuePair& queue, const KernelWindow& w) {
          const size_t arena = w.data(1) - w.data_offset(1) - (w.data(0) - w.data_offset(0));
          const std::array<RemoteWrite, 4> writes = {{{2, 0, w.data(0), 1},
                                                      {0, arena - 1, w.data(0), 2},
                                                      {1, 0, nullptr, 0, w.data_offset(1) + 4},
                                                      {1, w.data_offset(1), &elsewhere, 1}}};
          EXPECT_TRUE(w.rank() == 1 || queue.post(core, writes.at(mistake)));
        };
        if (self.rank == 0) {
          EXPECT_FAILS(run_queue(self, window, start, kQuiet), TW_DEVICE_FAULT, "rank 0",
                       std::array{"rank", "bytes", "not aligned", "source"}.at(mistake));
        } else {
          EXPECT_FAILS((run_queue(self, window, start, kQuiet), self.comm.barrier()),
                       TW_DEVICE_FAULT);
        }
        EXPECT_EQ(std::count(window.data<char>(), window.data<char>() + 64, 0), 64);
      });
    }
  }
}

// A lone rank's write from its window's second half to the first.
constexpr size_t kHalf = 8192;

RemoteWrite to_self(const KernelWindow& window, size_t offset = 0, size_t bytes = kHalf) {
  return {0, window.data_offset(0) + offset, window.data(0) + kHalf + offset, bytes};
}

template <class Start, class Rest, class... Parts>
void expect_fault(Start start, Rest rest, const Parts&... parts) {
  for (int seed = 0; seed < 3; ++seed) {
    run_ranks(1, on_sim(seed), [&](Rank& self) {
      const Window window = self.comm.window(2 * kHalf);
      EXPECT_FAILS(run_queue(self, window, start, rest), TW_DEVICE_FAULT, parts...);
    });
  }
}

TEST(SimQueue, ReportsASourceThatHasNotReachedMemory) {
  for (const bool packs : {false, true}) {
    const auto start = [packs](auto& core, QueuePair& queue, const KernelWindow& w) {
      const static std::array<float, 40> kRow{};
      if (packs) {
        core.quantize(w.data(0) + kHalf, TW_INT8_ROW, kRow.data(), TW_FLOAT32, kRow.size());
      } else {
        core.store(w.data(0) + kHalf, 'x');
      }
      EXPECT_TRUE(queue.post(core, to_self(w, packs ? 95 : 0, 1)));
    };
    expect_fault(start, kQuiet, "queue pair 0", "has a source that the core wrote at queue_test");
  }
}

TEST(SimQueue, ReportsASourceThatChangesUnderWay) {
  const auto start = [](auto& core, QueuePair& queue, const KernelWindow& w) {
    EXPECT_TRUE(queue.post(core, to_self(w)));
    queue.ring(core);
    core.store(w.data(0) + kHalf, 'x');
    core.write_back(w.data(0) + kHalf, 1);
  };
  expect_fault(start, kQuiet, "changed the source of the write of 8192 bytes");
}

TEST(SimQueue, ReportsAWriteThatItsPeerRefusesThroughItsCompletion) {
  const auto start = [](auto& core, QueuePair& queue, const KernelWindow& w) {
    EXPECT_TRUE(queue.post(core, {0, SIZE_MAX - 3, w.data(0), 8}));
  };
  expect_fault(start, kQuiet, "a write has failed, with status", "is outside that arena");
}

TEST(SimQueue, OnlyABareWordMayOutliveItsKernel) {
  const auto ring = [](auto& core, QueuePair& queue, const KernelWindow& /*window*/) {
    return queue.ring(core), true;
  };
  const auto data = [](auto& core, QueuePair& queue, const KernelWindow& w) {
    EXPECT_TRUE(queue.post(core, to_self(w)));
  };
  expect_fault(data, ring, "ends with no wait for done or quiet");
  run_ranks(1, on_sim(0), [&](Rank& self) {
    const Window window = self.comm.window(64);
    for (uint64_t value = 1; value < 100; ++value) {
      run_script(
          self.comm, window,
          [value, queue = QueuePair(self.comm.queue_pairs(), 0)](auto& core, auto& w) mutable {
            if (!queue.post(core, {0, 0, nullptr, 0, w.data_offset(0), value})) {
              return Step::kBlocked;
            }
            queue.ring(core);
            return Step::kDone;
          });
      ASSERT_EQ(*window.data<uint64_t>(), value);
    }
  });
}

TEST(SimQueue, AFailedLaunchLeavesNoWriteUnderWay) {
  run_ranks(1, on_sim(0), [&](Rank& self) {
    const Comm sibling = self.comm.split(0, 0);  // Its calls step the same simulation.
    const Window window = self.comm.window(2 * kHalf);
    std::fill_n(window.data<char>() + kHalf, kHalf, 1);
    const auto start = [](auto& core, QueuePair& queue, const KernelWindow& w) {
      EXPECT_TRUE(queue.post(core, to_self(w)));
      queue.ring(core);
      core.arrive();
      core.arrive();
    };
    EXPECT_FAILS(run_queue(self, window, start, kQuiet), TW_DEVICE_FAULT, "arrives again");
    for (int i = 0; i < 100; ++i) sibling.barrier();
    EXPECT_EQ(std::count(window.data<char>(), window.data<char>() + kHalf, 0), kHalf);
  });
}

// What a core saw of two writes with words, by looking past the simulator.
struct Sightings {
  bool operator==(const Sightings&) const = default;

  int steps = 0;
  bool partial = false;
  bool overtaken = false;
  bool backwards = false;
};

Sightings watch_two_writes(int seed) {
  static constexpr size_t kStart = 40;  // in no block's start
  static constexpr size_t kBytes = 3000;
  static constexpr size_t kBlock = 512;
  const Shared<Sightings> shared;
  run_ranks(1, on_sim(seed), [&](Rank& self) {
    const Window window = self.comm.window(2 * kHalf, 2);
    std::fill_n(window.data<char>() + kHalf, kHalf, 1);
    const tw_queue_view view = self.comm.queue_pairs();
    ASSERT_EQ(view.whole_bytes, kBlock);
    const auto body = [&seen = *shared, queue = QueuePair(view, 0), posted = 0U](
                          auto& core, const KernelWindow& w) mutable {
      for (; posted < 2; ++posted) {
        RemoteWrite write = to_self(w, kStart + (posted * kBytes), kBytes);
        write.word = w.signal_offset(0, posted);
        write.value = w.value_after(1);
        if (!queue.post(core, write)) break;
      }
      std::array<size_t, 2> landed{};
      for (uint32_t i = 0; i < 2; ++i) {
        const char* target = w.data(0) + kStart + (i * kBytes);
        landed.at(i) = std::count(target, target + kBytes, 1);
        EXPECT_TRUE(landed.at(i) == kBytes || w.count(core, 0, i) == 0);
        EXPECT_TRUE(landed.at(i) == 0 || seen.steps > 0);
        seen.partial |= landed.at(i) % kBytes != 0;
        seen.backwards |= target[0] < target[kBytes - 1];
        for (const char* byte = target + 1; byte < target + kBytes; ++byte) {
          EXPECT_TRUE(*byte == byte[-1] || reinterpret_cast<uintptr_t>(byte) % kBlock == 0);
        }
      }
      seen.overtaken |= landed[0] < kBytes && w.count(core, 0, 1) == 1;
      ++seen.steps;
      return queue.quiet(core) && posted == 2 ? Step::kDone : Step::kAdvanced;
    };
    run_script(self.comm, window, body);
  });
  return *shared;
}

TEST(SimQueue, DeliversLateInWholeBlocksAndOutOfOrderAsTheSeedSays) {
  Sightings ever;
  const auto seen_all = [&] { return ever.partial && ever.overtaken && ever.backwards; };
  for (int seed = 0; seed < 200 && (seed < 10 || !seen_all()); ++seed) {
    const Sightings seen = watch_two_writes(seed);
    EXPECT_EQ(watch_two_writes(seed), seen);
    ever.partial |= seen.partial;
    ever.overtaken |= seen.overtaken;
    ever.backwards |= seen.backwards;
  }
  EXPECT_TRUE(seen_all());
}

TEST(PackedRowsInKernels, GiveTheBitsOfTheRowOperationsOnEachDevice) {
  static constexpr size_t kElements = 300;
  for (const JobOptions& options : {JobOptions{}, on_sim(0)}) {
    run_ranks(1, options, [](Rank& self) {
      std::array<uint16_t, kElements> row{};
      for (size_t i = 0; i < kElements; ++i) row[i] = ordinary_bits(noise(i), TW_FLOAT16);
      const size_t bytes = kernels::packed_bytes(TW_FP8_GROUPS, kElements);
      const Window window = self.comm.window(bytes);
      std::array<float, kElements> got{};
      run_script(self.comm, window, [&](auto& core, const KernelWindow& w) {
        core.quantize(w.data(0), TW_FP8_GROUPS, row.data(), TW_FLOAT16, kElements);
        core.drain();
        const tw_term term{w.data(0), 3, TW_FP8_GROUPS};
        core.sum(got.data(), TW_FLOAT32, &term, 1, kElements, kernels::Use::kSoon);
        core.drain();
        return Step::kDone;
      });
      std::vector<char> packed(bytes);
      tw_rows_quantize(packed.data(), TW_FP8_GROUPS, row.data(), TW_FLOAT16, kElements);
      EXPECT_TRUE(std::equal(packed.begin(), packed.end(), window.data<char>()));
      std::array<float, kElements> expected{};
      const tw_term term{packed.data(), 3, TW_FP8_GROUPS};
      tw_rows_sum(expected.data(), TW_FLOAT32, &term, 1, kElements, 0, nullptr, 0);
      EXPECT_EQ(got, expected);
    });
  }
}

}  // namespace
}  // namespace tilewire::test
