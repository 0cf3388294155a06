#include "devices/cpu/budget.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace tilewire::cpu {
namespace {

Allowance on_cores(size_t first, size_t count, double quota = 0, uint32_t threads = 0) {
  Allowance allowance{{}, quota, threads};
  for (size_t core = first; core < first + count; ++core) allowance.cores.set(core);
  return allowance;
}

TEST(Budget, BoundRanksGetTheirOwnCores) {
  const std::vector ranks{on_cores(0, 3), on_cores(2000, 8)};
  EXPECT_EQ(Budget::of(ranks, 0).threads, 3U);
  EXPECT_EQ(Budget::of(ranks, 1).threads, 8U);
  EXPECT_EQ(Budget::of(ranks, 0).most_threads, 8U);
}

TEST(Budget, UnboundRanksShareTheCores) {
  EXPECT_EQ(Budget::of(std::vector(3, on_cores(0, 12)), 1).threads, 4U);
  EXPECT_FALSE(Budget::of(std::vector(3, on_cores(0, 3)), 1).oversubscribed());
  EXPECT_TRUE(Budget::of(std::vector(4, on_cores(0, 3)), 1).oversubscribed());
  EXPECT_EQ(Budget::of(std::vector(4, on_cores(0, 3)), 1).threads, 1U);
}

TEST(Budget, EachMachineSharesOutItsOwnCores) {
  std::vector ranks{on_cores(0, 4), on_cores(0, 4), on_cores(0, 4)};
  ranks[1].machine = {1};
  EXPECT_EQ(Budget::of(ranks, 2).threads, 2U);
  EXPECT_EQ(Budget::of(ranks, 1).threads, 4U);
  EXPECT_EQ(Budget::of(ranks, 2).most_threads, 4U);
}

TEST(Budget, OnlyRanksThatShareACoreAreOversubscribed) {
  const std::vector ranks{on_cores(0, 1), on_cores(1, 1), on_cores(0, 1)};
  EXPECT_TRUE(Budget::of(ranks, 0).oversubscribed());
  EXPECT_FALSE(Budget::of(ranks, 1).oversubscribed());
}

TEST(Budget, AQuotaIsDividedAmongTheRanks) {
  EXPECT_EQ(Budget::of(std::vector(2, on_cores(0, 64, 6.5)), 0).threads, 3U);
  EXPECT_TRUE(Budget::of(std::vector(2, on_cores(0, 64, 1.5)), 0).oversubscribed());
}

TEST(Budget, ARequestNeverPassesAffinityOrQuota) {
  EXPECT_EQ(Budget::of(std::vector(2, on_cores(0, 8, 0, 6)), 0).threads, 6U);
  EXPECT_EQ(Budget::of(std::vector(2, on_cores(0, 4, 0, 6)), 0).threads, 4U);
  EXPECT_EQ(Budget::of(std::vector(2, on_cores(0, 8, 2.5, 6)), 0).threads, 2U);
}

}  // namespace
}  // namespace tilewire::cpu
