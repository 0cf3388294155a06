// Batches that stream in many chunks, that worker threads share, or that outgrow 32 bits.
#include <cstring>

#include "support/support.hpp"

namespace tilewire::test {
namespace {

// About 2 MiB of tokens a rank, and four times that in rows.
const Layer kWide{.experts = 16, .hidden = 2051, .top_k = 4};
constexpr int kManyTokens = 500;

using LargeBatch = RankCounts;
FOR_RANK_COUNTS(LargeBatch, 1, 2, 3, 8);

TEST_P(LargeBatch, MatchesTheReferenceWithUnevenRanks) {
  run_ranks(GetParam(), [](Rank& self) {
    std::vector<int64_t> tokens(self.size, 20);
    tokens.back() = 0;
    tokens.front() = 2 * kManyTokens;
    const Round round(kWide, 0, tokens);
    expect_correct_on_all_paths(self.comm, round);
    expect_correct(self.comm, round, {.places = {Place::kPrivate}, .weights = Weights::kAtCombine});
  });
}

TEST_P(LargeBatch, MatchesTheReferenceWithVeryManyShortRows) {
  run_ranks(GetParam(), [](Rank& self) {
    expect_correct_on_all_paths(self.comm, Round({.hidden = 3}, 0, self.size, 70'000 / self.size));
  });
}

TEST_P(LargeBatch, MatchesTheReferenceWithRowsOfMegabytes) {
  run_ranks(GetParam(), [](Rank& self) {
    std::vector<int64_t> tokens(self.size);
    tokens.front() = 3;
    const Layer layer{.hidden = 600'001, .dtype = TW_FLOAT32};
    expect_correct_on_all_paths(self.comm, Round(layer, 0, tokens));
  });
}

TEST(Streaming, MatchesTheReferenceWhenTheRowsOutgrowTheCache) {
  run_ranks(2, [](Rank& self) {
    const auto bytes = static_cast<int64_t>(std::min<uint64_t>(machine().cache_bytes, 64 * kMiB));
    const Layer layer{.hidden = 4099, .top_k = 4, .dtype = TW_FLOAT32};
    const Round round(layer, 0, 2, bytes / (layer.hidden * layer.top_k * 4) + 1);
    for (int turn = 0; turn < 2; ++turn) expect_correct(self.comm, round, path(turn));
  });
}

class Workers : public RankCounts {
 protected:
  void SetUp() override {
    if (machine().cores < 2 || machine().core_quota != 0) GTEST_SKIP() << "needs two whole cores";
  }
};
FOR_RANK_COUNTS(Workers, 1, 2, 3);

TEST_P(Workers, GiveTheSameBitsAsOneThread) {
  run_ranks(GetParam(), {.join = false}, [](Rank& self) {
    const Round round(kWide, 0, self.size, kManyTokens);
    std::vector<std::vector<Row>> alone;
    for (const int threads : {1, 2}) {
      set_variable("TILEWIRE_THREADS", std::to_string(threads));
      const Comm comm = self.join_another(threads);
      ASSERT_EQ(comm.info().threads, threads);
      for (int turn = 0; turn < 2; ++turn) {
        alone.push_back(expect_correct(comm, round, path(turn)));
        EXPECT_TRUE(alone.back() == alone[turn]);
      }
    }
  });
}

TEST_P(Workers, HandleStridesSkewAndInvariance) {
  run_ranks(GetParam(), {.environment = {{"TILEWIRE_THREADS", "2"}}}, [](Rank& self) {
    Round round(kWide, 0, self.size, kManyTokens / 2);
    expect_correct(
        self.comm, round,
        {path(3).places, Weights::kAtCombine, TW_FLOAT64, TW_INT64, Layout::kAllReversed});
    round.layer.invariant = true;
    round.route(
        [](const Token& token, int64_t slot) { return token.key % 5 == 0 ? -1 : slot / 3; });
    expect_correct(self.comm, round, path(1));
  });
}

TEST_P(Workers, ReportABadIdInTheLastToken) {
  run_ranks(GetParam(), {.environment = {{"TILEWIRE_THREADS", "2"}}}, [](Rank& self) {
    const ExpertParallel ep(self.comm, kWide.options());
    Exchange exchange(self.comm, ep, Round(kWide, 0, self.size, kManyTokens));
    if (self.rank == 0) store_row(exchange.ids.matrix(), kManyTokens - 1, {0, 1, 2, 16});
    EXPECT_FAILS(exchange.call_dispatch(), TW_INVALID_ARGUMENT, "token 499", "slot 3");
    expect_usable(self.comm);
  });
}

TEST(WorkerCount, IsTheCoresOfARankThatIsAlone) {
  run_ranks(1, [](Rank& self) {
    EXPECT_EQ(machine().cores, std::ssize(allowed_cores()));
    EXPECT_LE(self.comm.info().threads, machine().cores);
    if (machine().core_quota == 0) {
      EXPECT_GE(self.comm.info().threads, std::min(machine().cores, 2));
    }
  });
}

TEST(WorkerCount, NeverExceedsTheAffinityMask) {
  run_ranks(1, {.join = false, .environment = {{"TILEWIRE_THREADS", "8"}}}, [](Rank&) {
    bind_to({allowed_cores().front()});
    const Comm comm = init();
    EXPECT_EQ(comm.info().threads, 1);
    const size_t threads = list_directory("/proc/self/task").size();
    expect_correct(comm, Round(kWide, 0, 1, kManyTokens));
    EXPECT_EQ(list_directory("/proc/self/task").size(), threads);
  });
}

class Gigabytes : public testing::Test {
 protected:
  void SetUp() override {
    if (!full() || kSanitized) GTEST_SKIP() << "runs with TILEWIRE_TEST_FULL=1 and no sanitizer";
    if (machine().memory_bytes < 16 * kGiB) GTEST_SKIP() << "needs 16 GiB of memory";
  }
};

TEST_F(Gigabytes, PutAndGetReachAcrossOffsetTwoToThe32) {
  run_ranks(2, [](Rank& self) {
    const Window window = self.comm.window(4 * kGiB + kMiB);
    const size_t offset = 4 * kGiB - kMiB / 2;
    std::vector<std::byte> bytes = pattern(self.rank, kMiB);
    window.put_signal(1 - self.rank, offset, bytes.data(), kMiB);
    window.wait(1 - self.rank, 1);
    EXPECT_TRUE(has_pattern(window.data<char>() + offset, 1 - self.rank, kMiB));
    EXPECT_EQ(*window.data<uint64_t>(), 0);
    window.get(1 - self.rank, 4 * kGiB, bytes.data(), kMiB / 2);
    EXPECT_EQ(std::memcmp(bytes.data(), &bytes[kMiB / 2], kMiB / 2), 0);
  });
}

TEST_F(Gigabytes, OneRankReceivesOverTwoToThe32Bytes) {
  run_ranks(2, [](Rank& self) {
    const Layer layer{.hidden = 16'385, .top_k = 32, .dtype = TW_FLOAT32};
    Round round(layer, 0, 2, 1024);
    round.route([](const Token& token, int64_t slot) { return token.ids[slot] / 2; });
    expect_correct(self.comm, round, {.places = {Place::kOverRows}});
    expect_correct(self.comm, round, {.places = {Place::kPrivate}});
  });
}

}  // namespace
}  // namespace tilewire::test
