// Communicators made from others.

#include "support/support.hpp"

namespace tilewire::test {
namespace {

using Split = RankCounts;
FOR_RANK_COUNTS(Split, 1, 2, 3, 8);

// The parent's rank of each member of `part`, which they tell each other through it.
std::vector<int> members(const Comm& part, int parent_rank) {
  const Window window = part.window(part.size() * sizeof(int));
  for (int peer = 0; peer < part.size(); ++peer) {
    window.put(peer, part.rank() * sizeof(int), &parent_rank, sizeof(int));
  }
  part.barrier();
  return {window.data<int>(), window.data<int>() + part.size()};
}

TEST_P(Split, GroupsByColorAndOrdersByKeyAndThenRank) {
  run_ranks(GetParam(), [](Rank& self) {
    constexpr int kColors[] = {-1, 0, 7, INT32_MAX};
    constexpr int kKeys[] = {INT32_MIN, -1, INT32_MAX};
    for (int number = 0; number < 12; ++number) {
      const auto color = [&](int rank) { return kColors[noise(number, rank, 0) % 4]; };
      const auto key = [&](int rank) { return kKeys[noise(number, rank, 1) % 3]; };
      const Comm part = self.comm.split(color(self.rank), key(self.rank));
      ASSERT_EQ(static_cast<bool>(part), color(self.rank) >= 0);
      if (!part) continue;

      std::vector<int> expected;
      for (const int wanted : kKeys) {
        for (int rank = 0; rank < self.size; ++rank) {
          if (color(rank) == color(self.rank) && key(rank) == wanted) expected.push_back(rank);
        }
      }
      EXPECT_EQ(members(part, self.rank), expected);
      expect_usable(part, number);
    }
  });
}

TEST_P(Split, NestsAndOutlivesItsParents) {
  run_ranks(GetParam(), {.timeout = 45s}, [](Rank& self) {
    Comm part = std::move(self.comm);
    for (int level = 0; part.size() > 1; ++level) {
      const int half = part.rank() % 2;
      const int expected = (part.size() + 1 - half) / 2;
      part = part.split(half);
      EXPECT_EQ(part.size(), expected);
      expect_usable(part, level);
    }
    EXPECT_EQ(part.info().timeout_ms, 45'000);
  });
}

TEST(Parts, KeepOpenRoundsApartFromEachOtherAndTheirParent) {
  run_ranks(4, [](Rank& self) {
    const Comm row = self.comm.split(self.rank / 2);
    const Comm column = self.comm.split(self.rank % 2);
    const ExpertParallel on_row(row, Layer{}.options());
    const ExpertParallel on_column(column, Layer{}.options());
    for (int number = 0; number < 20; ++number) {
      Exchange across(row, on_row, Round({}, 100 * number + self.rank / 2, 2), path(number));
      Exchange down(column, on_column, Round({}, 100 * number + 50 + self.rank % 2, 2),
                    path(number));
      across.dispatch();
      down.dispatch();
      expect_usable(self.comm, number);
      across.combine();
      down.combine();
    }
  });
}

TEST(Parts, BreakWithoutBreakingTheirParentOrEachOther) {
  run_ranks(4, [](Rank& self) {
    const Comm part = self.comm.split(self.rank / 2);
    self.meet();
    if (self.rank == 0) part.abort();
    expect_usable(self.comm);
    self.meet();
    if (self.rank < 2) {
      EXPECT_FAILS(part.barrier(), TW_ABORTED);
    } else {
      self.comm.abort();
      expect_usable(part);
    }
  });
}

TEST(Parts, DoNotMissARankOfAnotherPart) {
  run_ranks(3, [](Rank& self) {
    const Comm part = self.comm.split(self.rank / 2);
    self.meet();
    if (self.rank == 2) die();
    EXPECT_FAILS(self.comm.barrier(), TW_PEER_LOST, "rank 2");
    expect_usable(part);
  });
}

}  // namespace
}  // namespace tilewire::test
