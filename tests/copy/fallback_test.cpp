// An engine that fails, at each stage of its life.
#include <vector>

#include "faulty_engine.hpp"
#include "support/support.hpp"

namespace tilewire::test {
namespace {

using Block = std::vector<std::byte>;

void run_with(Faults faults, const std::function<void(Rank&, Faults&)>& body) {
  run_ranks(1, {.timeout = 100ms}, [&](Rank& self) {
    use_faulty_engine(self.comm.handle(), faults);
    body(self, faults);
    self.comm.close();
    EXPECT_EQ(faults.held, 0);
    EXPECT_EQ(faults.alive, 0);
  });
}

bool copies_right(const Comm& comm) {
  Block target(1000);
  comm.copy(target.data(), pattern(1, 1000).data(), 1000).wait(60s);
  return has_pattern(target.data(), 1, 1000);
}

void expect_fallback(const Faults& faults, const char* reason) {
  run_with(faults, [reason](Rank& self, const Faults& seen) {
    const Comm other = self.join_another();
    EXPECT_TRUE(copies_right(self.comm));
    EXPECT_EQ(seen.held, 0);
    const tw_copy_engine_info info = self.comm.start_copy_engine();
    EXPECT_STREQ(info.engine, "none");
    EXPECT_STREQ(info.reason, reason);
    EXPECT_EQ(info.view.count, 0);
    self.comm.barrier();

    EXPECT_STRNE(other.start_copy_engine().engine, "none");
    EXPECT_TRUE(copies_right(other));
  });
}

TEST(FaultyEngine, ThatCannotStartLeavesPlainCopies) {
  Faults faults;
  faults.start_fails = true;
  expect_fallback(faults, "no more streams");
}

TEST(FaultyEngine, ThatCopiesWronglyLeavesPlainCopies) {
  for (const uint32_t channel : {0, 55}) {
    Faults faults;
    faults.short_channel = channel;
    const std::string reason =
        "the engine failed its self-test: channel " + std::to_string(channel) + " copied wrongly";
    expect_fallback(faults, reason.c_str());
  }
}

TEST(FaultyEngine, ThatNeverAnswersLeavesPlainCopies) {
  Faults faults;
  faults.silent_channel = 23;
  expect_fallback(faults, "the engine failed its self-test: channel 23 gave no answer in 0.5 s");
}

TEST(FaultyEngine, KeepsWhatAFailedStartCouldNotReleaseAndTriesAfreshAfterAStop) {
  run_with({}, [](Rank& self, Faults& faults) {
    faults.start_fails = true;
    faults.failing_stops = 1;
    EXPECT_STREQ(self.comm.start_copy_engine().reason,
                 "no more streams; and its clean-up failed: a stream is busy");
    EXPECT_EQ(faults.held, kEngineResources / 2 - 1);
    EXPECT_TRUE(copies_right(self.comm));

    faults.start_fails = false;
    self.comm.stop_copy_engine();
    EXPECT_EQ(faults.held, 0);
    EXPECT_STREQ(self.comm.start_copy_engine().engine, "faulty");
  });
}

TEST(FaultyEngine, HasItsCleanUpRetriedByStopAndByClose) {
  run_with({}, [](Rank& self, Faults& faults) {
    const Block source = pattern(2, 100);
    Block target(100);
    const Event event = self.comm.copy(target.data(), source.data(), 100);
    faults.failing_stops = 3;
    EXPECT_FAILS(self.comm.stop_copy_engine(), TW_SYSTEM_ERROR, "clean-up failed", "is busy");
    EXPECT_EQ(faults.held, kEngineResources - 1);
    EXPECT_TRUE(contains(self.comm.start_copy_engine().reason, "clean-up failed"));
    EXPECT_TRUE(copies_right(self.comm));

    for (const int released : {2, 3}) {
      EXPECT_FAILS(self.comm.close(), TW_SYSTEM_ERROR, "is busy");
      EXPECT_EQ(faults.held, kEngineResources - released);
      EXPECT_EQ(faults.alive, 1);
    }
    self.comm.close();
    EXPECT_TRUE(event.test());
    EXPECT_TRUE(target == source);
  });
}

TEST(FaultyEngine, ThatFailsToStopHasItsCopiesOvertakenByNoPlainOne) {
  run_with({}, [](Rank& self, Faults& faults) {
    const int first = 1;
    const int second = 2;
    int target = 0;
    std::ignore = self.comm.copy(&target, &first, sizeof(int));
    faults.failing_stops = 1;
    EXPECT_FAILS(self.comm.stop_copy_engine(), TW_SYSTEM_ERROR);
    self.comm.copy(&target, &second, sizeof(int)).wait();
    self.comm.stop_copy_engine();
    EXPECT_EQ(target, second);
  });
}

TEST(FaultyEngine, ThatStallsTimesAWaitOutAndTheCopyGoesOn) {
  run_with({}, [](Rank& self, Faults& faults) {
    const Block source = pattern(3, 100);
    Block target(100);
    self.comm.start_copy_engine();
    faults.stalled = true;
    const Event event = self.comm.copy(target.data(), source.data(), 100);
    EXPECT_FAILS(event.wait(20ms), TW_TIMEOUT, "0.02 s", "still in flight");
    EXPECT_FALSE(event.test());
    self.comm.barrier();
    faults.stalled = false;
    event.wait();
    EXPECT_TRUE(target == source);
  });
}

TEST(FaultyEngine, ThatStallsWithAFullRingTimesOutAndLosesNoAcceptedCopy) {
  run_with({}, [](Rank& self, Faults& faults) {
    const Block source = pattern(4, 10'000);
    Block target(source.size());
    self.comm.start_copy_engine();
    faults.stalled = true;
    size_t accepted = 0;
    const auto fill = [&] {
      for (; accepted < source.size(); ++accepted) {
        std::ignore = self.comm.copy(&target[accepted], &source[accepted], 1);
      }
    };
    EXPECT_FAILS(fill(), TW_TIMEOUT, "ring did not drain");
    self.comm.close();
    EXPECT_GT(accepted, 100);
    Block expected(source.begin(), source.begin() + static_cast<ptrdiff_t>(accepted));
    expected.resize(source.size());
    EXPECT_TRUE(target == expected);
  });
}

}  // namespace
}  // namespace tilewire::test
