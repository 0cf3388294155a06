// The row operations that the interface offers on their own.

#include "support/support.hpp"

namespace tilewire::test {
namespace {

// Small enough for the cache, and too large for any.
constexpr size_t kBatchBytes[] = {0, size_t{1} << 40};

TEST(RowsCopy, FillsEveryTargetAndNothingElse) {
  for (const size_t batch_bytes : kBatchBytes) {
    for (const int64_t elements : {0, 1, 31, 32, 33, 1000, 5001}) {
      const std::vector<std::byte> source = pattern(elements, 2 * elements + 1);
      const Array targets[] = {{TW_FLOAT16, 1, elements},
                               {TW_FLOAT16, 1, elements, Layout::kOddAddress}};
      void* const addresses[] = {targets[0].matrix().data, targets[1].matrix().data};
      tw_rows_copy(addresses, 2, source.data(), 2 * elements, batch_bytes);
      tw_rows_drain();
      for (const Array& target : targets) {
        EXPECT_TRUE(has_pattern(target.matrix().data, elements, 2 * elements)) << elements;
        EXPECT_TRUE(target.guards_intact()) << elements;
      }
    }
  }
}

void expect_exact_sum(tw_dtype from, tw_dtype to, int64_t count, size_t batch_bytes) {
  constexpr int64_t kElements = 203;
  const Round round({.hidden = kElements, .top_k = count, .dtype = from}, 0, 1, 1);
  const Token& token = round.batches[0][0];
  const Array rows(from, count, kElements, Layout::kOddStride);
  std::vector<Term> expected;
  std::vector<tw_term> terms;
  for (int64_t slot = 0; slot < count; ++slot) {
    const auto weight = static_cast<float>(token.weights[slot]);
    expected.push_back({weight, round.answer(token, slot)});
    store_row(rows.matrix(), slot, expected.back().row);
    terms.push_back(
        {static_cast<char*>(rows.matrix().data) + slot * rows.matrix().row_stride, weight, from});
  }

  const Array target(to, 1, kElements);
  EXPECT_EQ(tw_rows_sum(target.matrix().data, to, terms.data(), count, kElements, batch_bytes,
                        nullptr, 0),
            0);
  tw_rows_drain();
  const Row got = load_row(target.matrix(), 0);
  for (int64_t col = 0; col < kElements; ++col) {
    ASSERT_EQ(got[col], encode(weighted_sum(expected, col, from).float32, to))
        << count << " terms, " << tw_dtype_name(from) << " to " << tw_dtype_name(to);
  }
  EXPECT_TRUE(target.guards_intact());
}

TEST(RowsSum, IsTheFusedSumInOrderBetweenAnyTwoTypes) {
  for (const tw_dtype from : kRowTypes) {
    for (const tw_dtype to : kRowTypes) {
      for (const int64_t count : {0, 1, 2, 5, 8, 9, 40}) {
        for (const size_t batch_bytes : kBatchBytes) expect_exact_sum(from, to, count, batch_bytes);
      }
    }
  }
}

TEST(RowsSum, ReportsAnOverflowInAnyElement) {
  for (size_t at = 0; at < 100; ++at) {
    std::vector<float> row(100, 65519);
    std::vector<uint16_t> target(100);
    const tw_term term{row.data(), 1, TW_FLOAT32};
    EXPECT_EQ(tw_rows_sum(target.data(), TW_FLOAT16, &term, 1, 100, 0, nullptr, 0), 0);
    row[at] = -65520;
    EXPECT_NE(tw_rows_sum(target.data(), TW_FLOAT16, &term, 1, 100, 0, nullptr, 0), 0) << at;
  }
}

}  // namespace
}  // namespace tilewire::test
