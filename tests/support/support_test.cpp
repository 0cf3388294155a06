// The harness and the reference must be able to fail.
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstdlib>
#include <limits>

#include "support/exchange.hpp"
#include "support/expect.hpp"
#include "support/floats.hpp"
#include "support/job.hpp"
#include "support/noise.hpp"

namespace tilewire::test {
namespace {

std::string report_of(const std::function<void()>& rank_one, JobOptions options = {}) {
  options.join = false;
  return Job(2, options,
             [&](Rank& self) {
               if (self.rank == 1) rank_one();
             })
      .failures();
}

TEST(Harness, ReportsAFailedAssertionWithItsRank) {
  for (const bool threads : {false, true}) {
    const std::string report =
        report_of([] { ADD_FAILURE() << "on purpose"; }, {.threads = threads});
    EXPECT_PRED2(contains, report, "on purpose");
    EXPECT_PRED2(contains, report, "rank 1 of 2");
    EXPECT_FALSE(contains(report, "rank 0"));
  }
}

TEST(Harness, ReportsAnExceptionACrashAndAHang) {
  EXPECT_PRED2(contains, report_of([] { throw std::runtime_error("thrown"); }), "thrown");
  EXPECT_PRED2(contains, report_of([] { raise(SIGKILL); }), "rank 1 died of SIGKILL");
  EXPECT_PRED2(contains, report_of([] { pause(); }, {.deadline = 100ms}), "rank 1 hangs");
}

#ifdef __SANITIZE_ADDRESS__
TEST(Harness, ReportsALeak) {
  const auto leak = [] {
    // Many, because a stale pointer in a register or on the stack hides one.
    for (int block = 0; block < 100; ++block) {
      void* volatile lost = std::malloc(64);
      static_cast<void>(lost);
    }
  };
  EXPECT_PRED2(contains, report_of(leak), "LeakSanitizer");
}
#endif

TEST(Reference, KnowsTheLandmarksOfEachFormat) {
  EXPECT_EQ(encode(1, TW_FLOAT16), 0x3c00);
  EXPECT_EQ(encode(-2.5, TW_BFLOAT16), 0xc020);
  EXPECT_EQ(encode(-0.0, TW_FLOAT16), 0x8000);
  EXPECT_EQ(encode(65519, TW_FLOAT16), 0x7bff);
  EXPECT_EQ(encode(65520, TW_FLOAT16), 0x7c00);
  EXPECT_EQ(largest(TW_FLOAT16), 65504);
  EXPECT_EQ(tiniest(TW_FLOAT16), 0x1p-24);
  EXPECT_EQ(tiniest(TW_BFLOAT16), 0x1p-133);
  EXPECT_EQ(largest(TW_FLOAT32), std::numeric_limits<float>::max());
  EXPECT_EQ(round_to(TW_FLOAT32, 0.1), 0.1F);
  EXPECT_TRUE(std::isnan(decode(0x7c01, TW_FLOAT16)));
}

TEST(Reference, RoundsBetweenAnyTwoNeighboursToTheNearerOrTheEven) {
  for (const tw_dtype dtype : {TW_FLOAT16, TW_BFLOAT16}) {
    for (uint64_t low = 0; decode(low, dtype) < largest(dtype); ++low) {
      const double middle = (decode(low, dtype) + decode(low + 1, dtype)) / 2;
      ASSERT_EQ(encode(decode(low, dtype), dtype), low);
      ASSERT_EQ(encode(middle * (1 - 1e-9), dtype), low);
      ASSERT_EQ(encode(middle, dtype), low + low % 2);
      ASSERT_EQ(encode(middle * (1 + 1e-9), dtype), low + 1);
    }
  }
}

TEST(Reference, NoticesOneWrongBit) {
  const auto flip = [](const tw_matrix& matrix) { static_cast<uint8_t*>(matrix.data)[0] ^= 1; };
  run_ranks(1, [&](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    Exchange exchange(self.comm, ep, Round({}, 0, 1));
    exchange.dispatch().combine();
    flip(exchange.dispatched.rows);
    EXPECT_THROW(exchange.check_rows(), std::runtime_error);
    flip(exchange.out.matrix());
    EXPECT_THROW(exchange.check_sums(), std::runtime_error);
  });

  std::vector<std::byte> bytes = pattern(1, 21);
  EXPECT_TRUE(has_pattern(bytes.data(), 1, 21));
  bytes[20] ^= std::byte{1};
  EXPECT_FALSE(has_pattern(bytes.data(), 1, 21));
}

TEST(Reference, NoticesAWriteBetweenElements) {
  const Array array(TW_FLOAT32, 2, 3, Layout::kEveryOtherColumn);
  store_row(array.matrix(), 1, {1, 2, 3});
  EXPECT_TRUE(array.guards_intact());
  static_cast<uint8_t*>(array.matrix().data)[4] = 0;
  EXPECT_FALSE(array.guards_intact());
}

}  // namespace
}  // namespace tilewire::test
