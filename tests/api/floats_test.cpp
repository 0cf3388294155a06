// Values at the edges of each float type.
#include <cfenv>
#include <cmath>

#include "support/support.hpp"

namespace tilewire::test {
namespace {

constexpr double kInfinity = INFINITY;

// Ranks 0 and 1 have one expert each, and each token has two slots on each.
Round two_and_two(tw_dtype dtype, const std::vector<double>& weights) {
  Round round({.experts = 2, .hidden = 130, .top_k = 4, .dtype = dtype}, 0, 2, 4);
  round.route([](const Token&, int64_t slot) { return slot / 2; });
  for (std::vector<Token>& batch : round.batches) {
    for (Token& token : batch) token.weights = weights;
  }
  return round;
}

// On every path, the sum of `answers` by `weights` is `expected` to the bit.
void expect_sum(const Comm& comm, tw_dtype dtype, const std::vector<double>& answers,
                const std::vector<double>& weights, double expected) {
  Round round = two_and_two(dtype, weights);
  round.answer_value = [&](const Token&, int64_t slot, int64_t) { return answers[slot]; };
  for (int turn = 0; turn < kPaths; ++turn) {
    for (const Row& row : expect_correct(comm, round, path(turn))) {
      for (const uint64_t bits : row) {
        ASSERT_PRED2(same, decode(bits, dtype), expected)
            << "path " << turn << ", answers " << testing::PrintToString(answers);
      }
    }
  }
}

using Floats = testing::TestWithParam<tw_dtype>;
INSTANTIATE_TEST_SUITE_P(Types, Floats, testing::ValuesIn(kRowTypes),
                         [](const auto& type) { return tw_dtype_name(type.param); });

TEST_P(Floats, DispatchMovesRandomBitsUntouched) {
  run_ranks(3, [](Rank& self) {
    const auto hidden = static_cast<int64_t>(kMiB / 32 / tw_dtype_size(GetParam()));
    Round round({.hidden = hidden, .dtype = GetParam()}, 0, 3);
    round.input_bits = [](const Token& token, int64_t col) { return noise(token.key, col); };
    expect_correct(self.comm, round);
    expect_correct(self.comm, round, {.layout = Layout::kEveryOtherColumn});
  });
}

TEST_P(Floats, NothingIsQuantisedWithinAHost) {
  run_ranks(3, [](Rank& self) {
    Round round({.hidden = 130, .dtype = GetParam()}, 0, 3);
    round.answer_value = [](const Token& token, int64_t slot, int64_t col) {
      if (token.key % 4 == 0) return 0.0;
      return col == 77 ? 1e4 : 1e-3 * static_cast<double>(noise(token.key, slot, col) % 1000);
    };
    round.input_bits = [&](const Token& token, int64_t col) {
      return encode(round.answer_value(token, 0, col), GetParam());
    };
    for (const tw_wire wire : {TW_WIRE_NATIVE, TW_WIRE_INT8, TW_WIRE_FP8}) {
      tw_ep_options options = round.layer.options();
      options.wire = wire;
      const ExpertParallel ep(self.comm, options);
      for (int turn = 0; turn < kPaths; ++turn) expect_correct(self.comm, ep, round, path(turn));
    }
  });
}

TEST_P(Floats, TiesRoundToEven) {
  run_ranks(2, [](Rank& self) {
    const double step = epsilon(GetParam());
    const auto sum = [&](double base, double steps, double expected) {
      expect_sum(self.comm, GetParam(), {base, 0, step, 0}, {1, 1, steps, 1}, expected);
      expect_sum(self.comm, GetParam(), {-base, -step, 0, 0}, {1, steps, 1, 1}, -expected);
    };
    sum(1, 0.5, 1);
    sum(1 + step, 0.5, 1 + 2 * step);
    sum(1, 0.5 + 0x1p-7, 1 + step);
    sum(1 + step, 0.5 - 0x1p-7, 1 + step);
    sum(2 - step, 0.5, 2);
  });
}

TEST_P(Floats, EveryBitPatternIsScaledAsTheReferenceSays) {
  run_ranks(2, [](Rank& self) {
    for (const double weight : {1.0, 0.5, -1.5, 1.0 / 3}) {
      Round round({.experts = 2, .hidden = 1 << 16, .top_k = 1, .dtype = GetParam()}, 0, 2, 1);
      for (int rank = 0; rank < 2; ++rank) round.batches[rank][0] = {1, {1 - rank}, {weight}};
      round.answer_value = [](const Token&, int64_t, int64_t col) {
        return decode(GetParam() == TW_FLOAT32 ? col << 16 | (noise(col) & 0xffff) : col,
                      GetParam());
      };
      // With one addend, a second rounding changes nothing.
      const std::vector<Row> direct = expect_correct(self.comm, round, path(0));
      const std::vector<Row> partial = expect_correct(self.comm, round, path(1));
      for (size_t col = 0; col < direct[0].size(); ++col) {
        ASSERT_PRED2(same, decode(partial[0][col], GetParam()), decode(direct[0][col], GetParam()))
            << "pattern " << col << ", weight " << weight;
      }
    }
  });
}

TEST_P(Floats, SubnormalsSurvive) {
  run_ranks(2, [](Rank& self) {
    const double tiny = tiniest(GetParam());
    expect_sum(self.comm, GetParam(), {tiny, 2 * tiny, 4 * tiny, tiny}, {1, 1, 1, 2}, 9 * tiny);
    expect_sum(self.comm, GetParam(), {3 * tiny, 0, 0, 0}, {0.5, 1, 1, 1}, 2 * tiny);
    const double normal = tiny / epsilon(GetParam());
    expect_sum(self.comm, GetParam(), {normal, 0, tiny, 0}, {1, 1, -1, 1}, normal - tiny);
  });
}

// The control register with flush-to-zero and denormals-are-zero, as -ffast-math leaves it.
#if defined(__x86_64__)
constexpr unsigned kFlushToZero = 0x8040;
unsigned& control(std::fenv_t& environment) { return environment.__mxcsr; }
#else
constexpr unsigned kFlushToZero = 1U << 24;
unsigned& control(std::fenv_t& environment) { return environment.__fpcr; }
#endif

// Makes the calls of `exchange` with flush-to-zero on and rounding upwards.
void expect_correct_in_an_odd_mode(Exchange& exchange) {
  const auto in_odd_mode = [](const auto& call) {
    std::fenv_t mode;
    std::fegetenv(&mode);
    control(mode) |= kFlushToZero;
    std::fesetenv(&mode);
    std::fesetround(FE_UPWARD);
    call();
    std::fegetenv(&mode);
    EXPECT_EQ(control(mode) & kFlushToZero, kFlushToZero);
    EXPECT_EQ(std::fegetround(), FE_UPWARD);
    std::fesetenv(FE_DFL_ENV);
  };
  in_odd_mode([&] { exchange.call_dispatch(); });
  exchange.answer();
  in_odd_mode([&] { exchange.call_combine(); });
  exchange.check_sums();
}

TEST_P(Floats, TheCallersFloatModeIsIgnoredAndKept) {
  // The batch is large enough for workers, which inherit the mode of the thread that starts them.
  run_ranks(2, {.environment = {{"TILEWIRE_THREADS", "2"}}}, [](Rank& self) {
    Round round({.hidden = 2048, .dtype = GetParam()}, 0, 2, 256);
    round.answer_value = [](const Token& token, int64_t slot, int64_t col) {
      const double unit = col % 2 == 0 ? tiniest(GetParam()) : 0.01;
      return unit * static_cast<double>(noise(token.key, slot, col) % 100);
    };
    round.batches[0][0].weights = {0x1p-130, 0x1p-131};
    const ExpertParallel ep(self.comm, round.layer.options());
    for (int turn = 0; turn < 2; ++turn) {
      Exchange exchange(self.comm, ep, round,
                        {.places = path(turn).places, .weight_type = TW_FLOAT64});
      expect_correct_in_an_odd_mode(exchange);
    }
  });
}

TEST_P(Floats, ZerosKeepTheirSign) {
  run_ranks(2, [](Rank& self) {
    expect_sum(self.comm, GetParam(), {-0.0, -0.0, -0.0, -0.0}, {1, 2, 3, 4}, -0.0);
    expect_sum(self.comm, GetParam(), {0, 0, 0, 5}, {-1, -2, -3, -0.0}, -0.0);
    expect_sum(self.comm, GetParam(), {-0.0, -0.0, 0, -0.0}, {1, 1, 1, 1}, 0.0);
    expect_sum(self.comm, GetParam(), {-3, 0, 3, 0}, {1, 1, 1, 1}, 0.0);
  });
}

TEST_P(Floats, InfinityAndNanPropagateFromEachSlot) {
  run_ranks(2, [](Rank& self) {
    for (int slot = 0; slot < 4; ++slot) {
      const std::vector<double> ones(4, 1);
      for (const double special : {kInfinity, -kInfinity, double{NAN}}) {
        std::vector<double> one_special = ones;
        one_special[slot] = special;
        expect_sum(self.comm, GetParam(), one_special, ones, special);
        expect_sum(self.comm, GetParam(), ones, one_special, special);
      }
    }
    expect_sum(self.comm, GetParam(), {kInfinity, 1, -kInfinity, 1}, {1, 1, 1, 1}, NAN);
    expect_sum(self.comm, GetParam(), {1, 1, kInfinity, 1}, {1, 1, 0, 1}, NAN);
  });
}

TEST_P(Floats, ATotalBeyondTheLargestValueIsInfinity) {
  run_ranks(2, [](Rank& self) {
    const double top = largest(GetParam());
    expect_sum(self.comm, GetParam(), {top, 0, top, 0}, {1, 1, 1, 1}, kInfinity);
    expect_sum(self.comm, GetParam(), {top, 0, top, 0}, {0.5, 1, 0.5, 1}, top);
  });
}

TEST(PartialSums, ThatOverflowTheirTypeStillGiveAFiniteTotal) {
  run_ranks(2, [](Rank& self) {
    expect_sum(self.comm, TW_FLOAT16, {60000, 60000, -60000, -59968}, {1, 1, 1, 1}, 32);
    // Between the largest bfloat16 and the largest float32.
    const double top = largest(TW_BFLOAT16);
    expect_sum(self.comm, TW_BFLOAT16, {top, 0x1p119, -top, 0}, {1, 1, 1, 1}, 0x1p119);
  });
}

TEST(PartialSums, MayOverflowHereAndThereInAStream) {
  for (const char* threads : {"1", "2"}) {
    run_ranks(2, {.environment = {{"TILEWIRE_THREADS", threads}}}, [](Rank& self) {
      for (const int one_in : {1, 7}) {
        Round round({.experts = 2, .hidden = 2051, .top_k = 4, .dtype = TW_FLOAT16}, 0, 2, 400);
        round.route([](const Token&, int64_t slot) { return slot / 2; });
        round.answer_value = [&](const Token& token, int64_t slot, int64_t col) -> double {
          if (token.key % one_in == 0 && token.key % 2051 == static_cast<uint64_t>(col)) {
            return slot < 2 ? 60000 : -59968;
          }
          return static_cast<double>(noise(token.key, slot, col) % 64);
        };
        expect_correct(self.comm, round,
                       {.places = {Place::kPrivate}, .weights = Weights::kNowhere});
      }
    });
  }
}

}  // namespace
}  // namespace tilewire::test
