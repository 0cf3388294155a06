// Long runs of mixed calls with no barrier among them.
#include <memory>
#include <thread>

#include "support/support.hpp"

namespace tilewire::test {
namespace {

// Sends a block to the next rank and checks the one from the rank before, against credits.
class Ring {
 public:
  static constexpr size_t kMostBytes = 256 * kKiB;

  explicit Ring(const Rank& self)
      : window_(self.comm.window(kMostBytes, 2)),
        rank_(self.rank),
        next_((self.rank + 1) % self.size),
        before_((self.rank + self.size - 1) % self.size) {}

  void pass(size_t bytes) {
    EXPECT_EQ(window_.wait(next_, passed_, kCredit), passed_);
    ++passed_;
    window_.put_signal(next_, 0, pattern(noise(rank_, passed_), bytes).data(), bytes, kData);
    EXPECT_EQ(window_.wait(before_, passed_, kData), passed_);
    EXPECT_TRUE(has_pattern(window_.data(), noise(before_, passed_), bytes)) << "block " << passed_;
    window_.signal(before_, kCredit);
  }

 private:
  enum Signal { kData, kCredit };

  Window window_;
  int rank_;
  int next_;
  int before_;
  uint64_t passed_ = 0;
};

using Traffic = RankCounts;
FOR_RANK_COUNTS(Traffic, 2, 3, 8);

TEST_P(Traffic, StaysCorrectWithJumpingSizesOpenRoundsAndALaggard) {
  run_ranks(GetParam(), [](Rank& self) {
    // A row is 8 bytes in one layer and 8 KiB in the other.
    const Layer layers[] = {{.hidden = 4}, {.hidden = 2048, .dtype = TW_FLOAT32}};
    const ExpertParallel eps[] = {{self.comm, layers[0].options()},
                                  {self.comm, layers[1].options()}};
    Ring ring(self);
    std::vector<std::unique_ptr<Exchange>> open;
    for (int call = 0; call < repeats(6000 / self.size, 20'000) && !HasFailure(); ++call) {
      const auto pick = [&](int what, uint64_t among) { return noise(call, what) % among; };
      if (pick(0, 20 * self.size) == static_cast<uint64_t>(self.rank)) {
        std::this_thread::sleep_for(pick(1, 1000) * 1us);
      }
      if (pick(2, 5) == 0) {
        ring.pass(size_t{8} << pick(3, 16));
      } else if (open.size() <= pick(4, 4)) {
        const uint64_t layer = pick(5, 2);
        const Round round(layers[layer], call, self.size, 1 << pick(6, 6));
        const Style style{path(static_cast<int>(pick(7, kPaths))).places, kWeights[pick(8, 4)]};
        open.push_back(std::make_unique<Exchange>(self.comm, eps[layer], round, style));
        open.back()->dispatch();
      } else {
        std::swap(open[pick(9, open.size())], open.back());
        open.back()->combine();
        open.pop_back();
      }
    }
    self.comm.barrier();
  });
}

using CounterBits = testing::TestWithParam<int>;
INSTANTIATE_TEST_SUITE_P(Bits, CounterBits, testing::Values(16, 31, 32),
                         testing::PrintToStringParamName());

TEST_P(CounterBits, AreNoLimitToRoundsAndSignals) {
  const std::string start = std::to_string((uint64_t{1} << GetParam()) - 100);
  run_ranks(3, {.environment = {{"TILEWIRE_COUNTER_START", start}}}, [](Rank& self) {
    Ring ring(self);
    for (int number = 0; number < 300 && !HasFailure(); ++number) {
      expect_usable(self.comm, number);
      ring.pass(64);
    }
    self.comm.barrier();
  });
}

TEST_P(Traffic, NoRankPassesABarrierBeforeAllHaveReachedIt) {
  const Shared<std::atomic<int>> arrivals;
  run_ranks(GetParam(), [&](Rank& self) {
    for (int number = 1; number <= 2000; ++number) {
      if (noise(number, self.rank) % 500 == 0) std::this_thread::sleep_for(2ms);
      ++*arrivals;
      self.comm.barrier();
      ASSERT_GE(*arrivals, number * self.size);
    }
  });
}

}  // namespace
}  // namespace tilewire::test
