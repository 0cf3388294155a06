// Runs a test of the CPU's row operations on every instruction set that this CPU has.
#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <cmath>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "devices/cpu/rows.hpp"
#include "support/floats.hpp"

namespace tilewire::test {

inline void choose(int64_t target) {
  hwy::SetSupportedTargetsForTest(target);
  hwy::GetChosenTarget().Update(hwy::SupportedTargets());
}

// One of Highway's targets for each set of row operations.
inline std::map<std::string, int64_t> instruction_sets() {
  std::map<std::string, int64_t> sets;
  for (int64_t rest = hwy::SupportedTargets() | HWY_STATIC_TARGET; rest != 0; rest &= rest - 1) {
    choose(rest & -rest);
    sets.emplace(cpu::instruction_set(), rest & -rest);
  }
  choose(0);
  return sets;
}

class Row {
 public:
  Row(tw_dtype dtype, size_t elements, size_t offset = 0)
      : dtype_(dtype), offset_(offset), lines_((elements * width() / sizeof(Line)) + 3) {}

  char* data() { return lines_[0].bytes + offset_; }
  void set(size_t index, uint64_t bits) { std::memcpy(data() + (index * width()), &bits, width()); }
  uint64_t bits(size_t index) {
    uint64_t bits = 0;
    std::memcpy(&bits, data() + (index * width()), width());
    return bits;
  }
  float value(size_t index) { return static_cast<float>(decode(bits(index), dtype_)); }

  // Whether element `index` is `expected`, rounded. Any NaN stands for any other.
  bool holds(size_t index, float expected) {
    return std::isnan(expected) ? std::isnan(value(index))
                                : bits(index) == encode(expected, dtype_);
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };

  [[nodiscard]] size_t width() const { return tw_dtype_size(dtype_); }

  tw_dtype dtype_;
  size_t offset_;
  std::vector<Line> lines_;
};

class OnEachInstructionSet : public testing::TestWithParam<std::pair<const std::string, int64_t>> {
 protected:
  void SetUp() override {
    choose(GetParam().second);
    ASSERT_EQ(cpu::instruction_set(), GetParam().first);
  }
  void TearDown() override { choose(0); }
};

#define FOR_INSTRUCTION_SETS(suite)                                           \
  INSTANTIATE_TEST_SUITE_P(Cpu, suite, testing::ValuesIn(instruction_sets()), \
                           [](const auto& test) { return test.param.first; })

}  // namespace tilewire::test
