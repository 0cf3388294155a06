// Kernels with one mistake each, which a CPU forgives and the simulator reports with its place.
#include <fmt/core.h>

#include <algorithm>

#include "script.hpp"
#include "support/expect.hpp"
#include "support/sim.hpp"

namespace tilewire::test {
namespace {

constexpr int kSeeds = 8;

std::string here(int line) { return fmt::format("faults_test.cpp:{}", line); }

enum class Flaw : uint8_t { kNone, kNoWriteBack, kNoInvalidate, kEarlyInvalidate };

// Rank 0 stores a number in rank 1's window, and lingers until rank 1 has loaded it.
constexpr int kStoreLine = __LINE__ + 7;
constexpr int kLoadLine = __LINE__ + 14;
void hand_over(const Rank& self, Flaw flaw) {
  const Window window = self.comm.window(64);
  run_script(self.comm, window, [flaw, started = false](auto& core, const KernelWindow& w) mutable {
    auto* number = w.data<int>(1);
    if (w.rank() == 0) {
      if (!started) core.store(number, 7);
      if (!started && flaw != Flaw::kNoWriteBack) core.write_back(number, sizeof(int));
      if (!std::exchange(started, true)) w.signal(core, 1, 0);
      return w.arrived(core, 1, 0, 1) ? Step::kDone : Step::kBlocked;
    }
    if (flaw == Flaw::kEarlyInvalidate) core.invalidate(number, sizeof(int));
    if (!w.arrived(core, 0, 0, 1)) return Step::kBlocked;
    if (flaw == Flaw::kNone || flaw == Flaw::kNoWriteBack) core.invalidate(number, sizeof(int));
    EXPECT_EQ(core.load(number), 7);
    w.signal(core, 0, 0);
    return Step::kDone;
  });
}

TEST(Faults, ACorrectHandOverPassesOnEverySeed) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    run_ranks(2, on_sim(seed), [](Rank& self) { hand_over(self, Flaw::kNone); });
  }
}

TEST(Faults, ACpuForgivesMissingCacheMaintenance) {
  run_ranks(2, [](Rank& self) {
    for (const Flaw flaw : {Flaw::kNoWriteBack, Flaw::kNoInvalidate}) hand_over(self, flaw);
  });
}

TEST(Faults, AMissingWriteBackIsAStaleReadWithBothPlacesAndFailsEveryRank) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    run_ranks(2, on_sim(seed), [seed](Rank& self) {
      if (self.rank == 1) {
        EXPECT_FAILS(hand_over(self, Flaw::kNoWriteBack), TW_DEVICE_FAULT,
                     "rank 1, core 0 makes a stale read at " + here(kLoadLine),
                     "rank 0, core 0 wrote it at " + here(kStoreLine), "no write_back",
                     fmt::format("TILEWIRE_SIM_SEED={}", seed));
      } else {
        EXPECT_FAILS(hand_over(self, Flaw::kNoWriteBack), TW_DEVICE_FAULT, "rank 1");
      }
      EXPECT_FAILS(self.comm.barrier(), TW_DEVICE_FAULT, "broken");
    });
  }
}

int stale_reads(Flaw flaw) {
  const Shared<std::atomic<int>> reports;
  for (int seed = 0; seed < kSeeds; ++seed) {
    run_ranks(2, on_sim(seed), [&](Rank& self) {
      const tw_status status = STATUS_OF(hand_over(self, flaw));
      if (status == TW_OK || self.rank == 0) return;
      EXPECT_TRUE(failed(status, TW_DEVICE_FAULT, "stale read at " + here(kLoadLine)));
      ++*reports;
    });
  }
  return *reports;
}

TEST(Faults, AMissingInvalidateIsAStaleReadOnEverySeed) {
  EXPECT_EQ(stale_reads(Flaw::kNoInvalidate), kSeeds);
}

TEST(Faults, AnInvalidateBeforeTheWaitIsAStaleReadOnEverySeed) {
  EXPECT_EQ(stale_reads(Flaw::kEarlyInvalidate), kSeeds);
}

template <class Body>
void expect_fault(Body body, const std::string& what, const std::string& where, int cores = 1) {
  run_ranks(1, on_sim(0), [&](Rank& self) {
    const Window window = self.comm.window(256);
    EXPECT_FAILS(run_script(self.comm, window, body, {.cores = cores}), TW_DEVICE_FAULT, what,
                 where);
  });
}

TEST(Faults, TwoCoresThatStoreToOneLineUndoEachOther) {
  const auto body = [](auto& core, const KernelWindow& w) {
    core.store(w.data<int>(0) + core.index(), 1);
    core.write_back(w.data(0), 8);
    return Step::kDone;
  };
  expect_fault(body, "undoes another write", here(__LINE__ - 3), 2);
}

TEST(Faults, AStoreThatIsNeverWrittenBackIsReported) {
  const auto body = [](auto& core, const KernelWindow& w) {
    core.store(w.data<int>(0), 1);
    return Step::kDone;
  };
  expect_fault(body, "ends with no write_back", here(__LINE__ - 3));
}

TEST(Faults, ACopyThatIsNeverDrainedIsReported) {
  const auto body = [](auto& core, const KernelWindow& w) {
    core.copy(w.data(0), w.data(0) + 64, 64);
    return Step::kDone;
  };
  expect_fault(body, "ends with no drain", here(__LINE__ - 3));
}

TEST(Faults, ACopyOfStoresThatWereNotWrittenBackIsReported) {
  const auto body = [](auto& core, const KernelWindow& w) {
    core.store(w.data<int>(0) + 20, 1);
    core.copy(w.data(0), w.data(0) + 64, 64);
    return Step::kDone;
  };
  expect_fault(body, "reads at " + here(__LINE__ - 3), "stored at " + here(__LINE__ - 4));
}

TEST(Faults, ChangingTheSourceOfACopyBeforeItsDrainIsReported) {
  const auto body = [](auto& core, const KernelWindow& w) {
    core.copy(w.data(0), w.data(0) + 64, 64);
    core.store(w.data<int>(0) + 20, 1);
    return Step::kDone;
  };
  expect_fault(body, "writes at " + here(__LINE__ - 3), "may still be reading");
}

// Core 1 acts, and core 0 reacts once it sees the flag that core 1 was given.
template <class Act, class React>
void expect_fault_between_cores(Act act, React react, const std::string& what) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    run_ranks(1, on_sim(seed), [&](Rank& self) {
      const Window window = self.comm.window(sizeof(uint64_t));
      const auto body = [&](auto& core, const KernelWindow& w) {
        if (core.index() == 1) {
          act(core, w.data<uint64_t>(0));
        } else {
          if (!core.reached(w.data<uint64_t>(0), 1)) return Step::kBlocked;
          react(core);
        }
        return Step::kDone;
      };
      EXPECT_FAILS(run_script(self.comm, window, body, {.cores = 2}), TW_DEVICE_FAULT, what);
    });
  }
}

TEST(Faults, GuardsOnTheWrongSideOfASignalAreReportedInAnyMemory) {
  int number = 0;
  int other = 7;
  const auto read = [&](auto& core) {
    core.invalidate(&number, sizeof(int));
    core.load(&number);
  };
  const auto stores = [&](auto& core, uint64_t* flag) {
    core.store(&number, 7);
    core.release(flag, 1);
    core.write_back(&number, sizeof(int));
  };
  const auto copies = [&](auto& core, uint64_t* flag) {
    core.copy(&number, &other, sizeof(int));
    core.release(flag, 1);
    core.drain();
  };
  expect_fault_between_cores(stores, read, "no write_back first");
  expect_fault_between_cores(copies, read, "no drain first");
  expect_fault_between_cores(copies, [&](auto& core) { core.store(&other, 9); }, "writes too soon");
}

TEST(Faults, AMissingInvalidateOfTheCallersOwnMemoryIsReported) {
  int number = 0;
  const auto stores = [&](auto& core, uint64_t* flag) {
    core.store(&number, 7);
    core.write_back(&number, sizeof(int));
    core.release(flag, 1);
  };
  expect_fault_between_cores(stores, [&](auto& core) { core.load(&number); }, "stale read");
}

TEST(Faults, AWriteBackOfTheCallersOwnMemoryCoversOnlyTheBytesNamed) {
  alignas(64) std::array<int, 2> numbers{};
  const auto body = [&](auto& core, const KernelWindow& /*w*/) {
    for (int& number : numbers) core.store(&number, 1);
    core.write_back(numbers.data(), sizeof(int));
    return Step::kDone;
  };
  expect_fault(body, "ends with no write_back", here(__LINE__ - 4));
}

TEST(Faults, UsesOfTheCoresBarrierThatACpuCannotServeAreReported) {
  const auto all_poll = [](auto& core, const KernelWindow& /*w*/) {
    return core.all_arrived() ? Step::kDone : Step::kBlocked;
  };
  expect_fault(all_poll, "only core 0", here(__LINE__ - 2), 2);
  const auto twice = [](auto& core, const KernelWindow& /*w*/) {
    for (int i = 0; i < 2; ++i) core.arrive();
    return Step::kDone;
  };
  expect_fault(twice, "arrives again", "core 0");
}

TEST(Faults, AKernelThatWatchesTheClockOrPollsOneRankAStepIsNoDeadlock) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    run_ranks(8, on_sim(seed), [](Rank& self) {
      const Window window = self.comm.window(0);
      const auto body = [start = int64_t{-1}, steps = 0U](auto& core,
                                                          const KernelWindow& w) mutable {
        if (w.rank() == 0)
          return w.arrived(core, steps++ % w.size(), 0, 1) ? Step::kDone : Step::kBlocked;
        if (w.rank() != 7) return Step::kDone;
        if (start < 0) start = core.now_ns();
        if (core.now_ns() - start < 1'000'000) return Step::kBlocked;
        w.signal(core, 0, 0);
        return Step::kDone;
      };
      run_script(self.comm, window, body);
    });
  }
}

TEST(Faults, BulkOperationsLandLateInPiecesAndOutOfOrder) {
  constexpr size_t kBytes = 1000;
  struct Seen {
    bool late, torn, overtaken;
  };
  const Shared<Seen> seen;
  for (int seed = 0; seed < 4 * kSeeds; ++seed) {
    run_ranks(1, on_sim(seed), [&](Rank& self) {
      const Window window = self.comm.window(2 * kBytes);
      const std::vector<char> ones(kBytes, 1);
      const auto body = [&, steps = 0](auto& core, const KernelWindow& w) mutable {
        char* target = w.data(0);
        if (steps++ == 0) {
          core.copy(target, ones.data(), kBytes);
          core.copy(target + kBytes, ones.data(), kBytes);
          return Step::kAdvanced;
        }
        // A look from outside the simulation.
        const size_t first = std::count(target, target + kBytes, 1);
        const size_t second = std::count(target + kBytes, target + (2 * kBytes), 1);
        seen->late |= first == 0;
        seen->torn |= first % kBytes != 0;
        seen->overtaken |= second > first;
        if (first + second < 2 * kBytes) return Step::kBlocked;
        core.drain();
        return Step::kDone;
      };
      run_script(self.comm, window, body);
    });
  }
  EXPECT_TRUE(seen->late && seen->torn && seen->overtaken);
}

TEST(Faults, ADeadlockIsReportedAtOnceWithEveryPlace) {
  run_ranks(3, on_sim(0), [](Rank& self) {
    const Window window = self.comm.window(0);
    const auto body = [](auto& core, const KernelWindow& w) {
      return w.arrived(core, (w.rank() + 1) % w.size(), 0, 5) ? Step::kDone : Step::kBlocked;
    };
    const std::string place = here(__LINE__ - 2);
    const std::string wait = "core 0 (and 1 more) waits at " + place + " for 5, and sees 0";
    const auto start = Clock::now();
    EXPECT_FAILS(run_script(self.comm, window, body, {.cores = 2}), TW_TIMEOUT, "deadlock",
                 "rank 0, " + wait, "rank 1, " + wait, "rank 2, " + wait);
    EXPECT_LT(Clock::now() - start, 20s);  // The timeout is 60 s.
  });
}

}  // namespace
}  // namespace tilewire::test
