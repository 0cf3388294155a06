// Packed rows have the bytes that docs/formats.md defines, on every instruction set.
#include "tilewire/kernels/packed.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <random>
#include <vector>

#include "instruction_sets.hpp"
#include "support/system.hpp"

namespace tilewire::test {
namespace {

using Bytes = std::vector<uint8_t>;
using Floats = std::vector<float>;

constexpr std::array kPackedTypes{TW_INT8_ROW, TW_FP8_ROW, TW_INT8_GROUPS, TW_FP8_GROUPS};

// The formats, from their definitions and without the library.
struct Format {
  explicit Format(tw_dtype packed, size_t count)
      : float8(packed == TW_FP8_ROW || packed == TW_FP8_GROUPS),
        groups(packed == TW_INT8_GROUPS || packed == TW_FP8_GROUPS),
        elements(count),
        span(groups ? 128 : std::max<size_t>(count, 1)) {}

  static size_t padded(size_t bytes) { return (bytes + 31) / 32 * 32; }
  static float float8_size(int bits) {
    return std::ldexp(static_cast<float>(bits < 8 ? bits : 8 + (bits % 8)),
                      std::max(bits / 8, 1) - 10);
  }
  static uint8_t nearest_float8(float value) {
    const int binade = std::max(value == 0 ? -6 : std::ilogb(value), -6);
    const auto steps = static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), 3 - binade)));
    return (std::signbit(value) ? 128 : 0) + (8 * (binade + 6)) + steps;
  }

  [[nodiscard]] size_t value_at(size_t index) const { return (groups ? 0 : 32) + index; }
  [[nodiscard]] size_t scale_at(size_t index) const {
    return groups ? padded(elements) + (index / 128 * 4) : 0;
  }
  [[nodiscard]] float scale(const Bytes& row, size_t index) const {
    float scale = 0;
    std::memcpy(&scale, &row.at(scale_at(index)), 4);
    return scale;
  }
  [[nodiscard]] float value(const Bytes& row, size_t index) const {
    const uint8_t bits = row.at(value_at(index));
    if (!float8) return static_cast<int8_t>(bits);
    return bits < 128 ? float8_size(bits) : -float8_size(bits - 128);
  }

  [[nodiscard]] Bytes pack(const Floats& x, tw_dtype dtype) const {
    Bytes row(padded(elements) + (groups ? padded((elements + 127) / 128 * 4) : 32));
    if (!groups) row[4] = float8 ? 2 : 1;
    const bool halves = !float8 && !groups && dtype == TW_FLOAT16;
    const auto half = [](float value) { return static_cast<float>(round_to(TW_FLOAT16, value)); };
    const float limit = float8 ? 448 : 127;
    for (size_t begin = 0; begin < elements || (begin == 0 && !groups); begin += span) {
      const size_t end = std::min(elements, begin + span);
      float peak = 0;
      for (size_t i = begin; i < end; ++i) {
        peak = std::max(peak, std::isnan(x[i]) ? INFINITY : std::abs(x[i]));
      }
      const bool finite = std::isfinite(peak);
      peak = peak == 0 ? limit : std::clamp(peak, 0x1p-117F, std::nextafter(FLT_MAX, 0.0F));
      const float scale = finite ? peak / limit : std::bit_cast<float>(0x7FC00000);
      std::memcpy(&row[scale_at(begin)], &scale, 4);
      float inverse = limit / peak;
      if (halves && inverse <= 65504) inverse = half(inverse);
      for (size_t i = begin; finite && i < end; ++i) {
        const float product = halves ? half(x[i] * inverse) : x[i] * inverse;
        row[value_at(i)] = float8 ? nearest_float8(product) : std::lrint(product);
      }
    }
    return row;
  }

  bool float8;
  bool groups;
  size_t elements;
  size_t span;
};

Floats rounded(Floats x, tw_dtype dtype) {
  for (float& value : x) value = static_cast<float>(round_to(dtype, value));
  return x;
}

// Also checks that nothing beside the row is written.
Bytes quantize(tw_dtype packed, const Floats& x, tw_dtype dtype, size_t offset = 0) {
  constexpr uint8_t kRubbish = 0xA5;
  constexpr size_t kMargin = 64;
  Row source(dtype, x.size(), offset);
  for (size_t i = 0; i < x.size(); ++i) source.set(i, encode(x[i], dtype));
  source.set(x.size(), encode(NAN, dtype));
  const size_t bytes = kernels::packed_bytes(packed, x.size());
  Bytes memory(offset + bytes + kMargin, kRubbish);
  uint8_t* row = &memory[offset];
  cpu::quantize(row, packed, source.data(), dtype, x.size());
  EXPECT_EQ(std::count(memory.data(), row, kRubbish), offset);
  EXPECT_EQ(std::count(row + bytes, row + bytes + kMargin, kRubbish), kMargin);
  return {row, row + bytes};
}

Floats dequantize(tw_dtype packed, const Bytes& row, size_t elements, float weight = 1) {
  Floats result(elements);
  const tw_term term{row.data(), weight, packed};
  EXPECT_FALSE(cpu::sum(result.data(), TW_FLOAT32, &term, 1, elements, {}));
  return result;
}

void expect_as_defined(tw_dtype packed, const Floats& x, tw_dtype dtype, size_t offset = 0) {
  const Bytes got = quantize(packed, x, dtype, offset);
  const Bytes expected = Format(packed, x.size()).pack(x, dtype);
  ASSERT_EQ(got.size(), expected.size());
  const auto [wrong, right] = std::ranges::mismatch(got, expected);
  ASSERT_EQ(wrong, got.end()) << "type " << packed << " from " << x.size() << " of type " << dtype
                              << ": byte " << wrong - got.begin() << " is " << +*wrong << ", not "
                              << +*right;
}

class PackedRows : public OnEachInstructionSet {
 protected:
  Floats gaussian(size_t elements, float deviation = 1) {
    std::normal_distribution<float> draw(0, deviation);
    Floats x(elements);
    for (float& value : x) value = draw(random_);
    return x;
  }

  std::mt19937_64 random_{1};  // NOLINT(bugprone-random-generator-seed): tests repeat
};

TEST(PackedLayout, AnInt8RowOf5120TakesElevenBlocksOf480) {
  EXPECT_EQ(kernels::packed_bytes(TW_INT8_ROW, 5120), 5152U);
  EXPECT_EQ(kernels::packed_bytes(TW_FP8_GROUPS, 5120), 5280U);
  EXPECT_EQ(kernels::packed_bytes(TW_FP8_GROUPS, 129), 192U);
  EXPECT_EQ(tw_rows_quantize(nullptr, TW_INT8_ROW, nullptr, TW_FLOAT16, 1), 64U);
}

// These come from NumPy's float16 and ml_dtypes' float8_e4m3fn. In both INT8 rows, FP32 products
// would give other values for the six elements after the peak.
TEST_P(PackedRows, GoldenRowsHaveTheirBytes) {
  struct Golden {
    tw_dtype packed;
    std::array<uint16_t, 12> halves;
    uint32_t scale;
    std::array<int, 12> values;
  };
  const std::array<Golden, 4> rows = {{
      {TW_INT8_ROW,
       {0xC2FA, 0x40DD, 0x3F6A, 0x3741, 0xBC8F, 0xBCE4, 0xBD1C, 0xBA6A, 0xBD4C, 0xB3F3, 0x36BA,
        0x3C8B},
       0x3CE10204,
       {-127, 88, 68, 16, -42, -44, -46, -29, -48, -9, 15, 41}},
      {TW_INT8_ROW,  // Its inverse is beyond float16.
       {0x0DD8, 0x8A7D, 0x83C6, 0x0A07, 0x0D68, 0x027C, 0x0AF2, 0x0569, 0x01A0, 0x01A4, 0x8015,
        0x849E},
       0x363C78F2,
       {127, -70, -20, 66, 118, 14, 76, 29, 9, 9, 0, -25}},
      {TW_FP8_ROW,  // With ties, among subnormals too.
       {0x4300, 0xC300, 0x3040, 0x30C0, 0xBCF0, 0x0000, 0x8000, 0x0080, 0x0180, 0x068E, 0x41CD,
        0x91BC},
       0x3C000000,
       {0x7E, 0xFE, 0x58, 0x5A, 0xF2, 0x00, 0x80, 0x00, 0x02, 0x07, 0x7C, 0x9B}},
      {TW_FP8_ROW,
       {0xC452, 0xC300, 0x3040, 0x30C0, 0xBCF0, 0x0000, 0x8000, 0x0080, 0x0180, 0x068E, 0x41CD,
        0x91BC},
       0x3C1E0000,
       {0xFE, 0xFB, 0x56, 0x57, 0xF0, 0x00, 0x80, 0x00, 0x01, 0x05, 0x79, 0x99}},
  }};
  for (const Golden& golden : rows) {
    Floats x;
    for (const uint16_t bits : golden.halves)
      x.push_back(static_cast<float>(decode(bits, TW_FLOAT16)));
    Bytes expected(64);
    std::memcpy(expected.data(), &golden.scale, 4);
    expected[4] = golden.packed == TW_INT8_ROW ? 1 : 2;
    std::ranges::copy(golden.values, &expected[32]);
    EXPECT_EQ(quantize(golden.packed, x, TW_FLOAT16), expected);
  }
}

TEST_P(PackedRows, AnyLengthAlignmentAndMagnitudeIsPackedAsDefined) {
  for (size_t trial = 0; trial < 360; ++trial) {
    // The first dozen are empty, and the second longer than one pass takes.
    const size_t elements = trial < 24 ? trial / 12 * 8500 : random_() % (trial * 4);
    const tw_dtype dtype = kRowTypes[trial % 3];
    const int exponent = dtype == TW_FLOAT16 ? static_cast<int>(random_() % 36) - 24
                                             : static_cast<int>(random_() % 260) - 140;
    const Floats x = rounded(gaussian(elements, std::ldexp(1.0F, exponent)), dtype);
    expect_as_defined(kPackedTypes[trial % 4], x, dtype, random_() % 64);
  }
}

TEST_P(PackedRows, EveryFloat16BelowAPeakIsRoundedAsDefined) {
  // With exact products, with others, and on both sides of the largest inverse in float16.
  std::vector<uint16_t> peaks = {0x57F0, 0x5F00, 0x7BFF, 0x17F0, 0x17F1};
  while (peaks.size() < (full() ? 200 : 7)) peaks.push_back(1 + (random_() % 0x7BFF));
  for (const uint16_t peak : peaks) {
    Floats x;
    for (uint32_t bits = 0; bits <= peak; ++bits) {
      x.push_back(static_cast<float>(decode(bits | (random_() & 0x8000), TW_FLOAT16)));
    }
    expect_as_defined(TW_INT8_ROW, x, TW_FLOAT16);
    expect_as_defined(TW_FP8_ROW, x, TW_FLOAT16);
  }
}

// Rows with nothing small in them take a path of their own, which has a table for each peak.
TEST_P(PackedRows, EveryFractionUnderEveryPeakGivesItsFloat8) {
  for (const tw_dtype dtype : {TW_FLOAT16, TW_BFLOAT16}) {
    const uint64_t binade = encode(2, dtype) - encode(1, dtype);
    const uint64_t exponents = encode(INFINITY, dtype) / binade;
    for (uint64_t fraction = 0; fraction < binade; fraction += full() || binade < 1024 ? 1 : 13) {
      const uint64_t peak = (binade * (fraction % exponents)) + fraction;
      Floats x = {static_cast<float>(decode(peak, dtype))};
      // Lower and lower, and at last too low for that path.
      for (uint64_t i = 0; i < 2 * binade; ++i) {
        const uint64_t below = i + (binade * (i < binade ? random_() % 14 : 13));
        x.push_back(static_cast<float>(
            decode((peak - std::min(peak, below)) | (random_() & 0x8000), dtype)));
      }
      expect_as_defined(TW_FP8_ROW, x, dtype);
      expect_as_defined(TW_FP8_GROUPS, x, dtype);
    }
  }
}

TEST_P(PackedRows, FloatsAtAndBesideEveryTieGoToTheNearestEven) {
  for (const tw_dtype packed : {TW_INT8_ROW, TW_FP8_ROW}) {
    const auto size = [&](int bits) {
      return packed == TW_FP8_ROW ? Format::float8_size(bits) : static_cast<float>(bits);
    };
    const int last = packed == TW_FP8_ROW ? 126 : 127;
    Floats x = {size(last)};  // The scale is then 1.
    Bytes expected = {static_cast<uint8_t>(last)};
    for (int bits = 0; bits < last; ++bits) {
      const float tie = (size(bits) + size(bits + 1)) / 2;
      x.insert(x.end(), {std::nextafter(tie, 0.0F), tie, std::nextafter(tie, INFINITY)});
      for (const int value : {bits, bits + (bits % 2), bits + 1}) expected.push_back(value);
    }
    const Bytes row = quantize(packed, x, TW_FLOAT32);
    EXPECT_EQ(Bytes(&row[32], &row[32] + x.size()), expected);
  }
}

TEST_P(PackedRows, ZerosHaveAScaleOfOneAndComeBack) {
  for (const tw_dtype packed : kPackedTypes) {
    const Bytes row = quantize(packed, Floats(200), TW_FLOAT16);
    EXPECT_EQ(Format(packed, 200).scale(row, 199), 1);
    EXPECT_EQ(dequantize(packed, row, 200), Floats(200));
  }
}

TEST_P(PackedRows, FiniteRowsComeBackWithinTheBoundAtAnyExtreme) {
  for (const tw_dtype packed : kPackedTypes) {
    for (const tw_dtype dtype : kRowTypes) {
      for (const double peak : {tiniest(dtype), 1e-37, 1e-3, 1.0, largest(dtype)}) {
        for (const float others : {0.2F, 1e-4F}) {  // The second makes the peak an outlier.
          Floats x = gaussian(300, others);
          for (float& value : x) value = std::clamp(value, -1.0F, 1.0F) * static_cast<float>(peak);
          x[130] = static_cast<float>(-peak);
          x = rounded(x, dtype);
          expect_as_defined(packed, x, dtype);
          const Bytes row = quantize(packed, x, dtype);
          const Floats back = dequantize(packed, row, x.size());
          const Format format(packed, x.size());
          const double steps = packed == TW_INT8_ROW && dtype == TW_FLOAT16 ? 0.6 : 0.5001;
          for (size_t i = 0; i < x.size(); ++i) {
            const double scale = format.scale(row, i);
            ASSERT_TRUE(std::isnormal(format.scale(row, i)));
            ASSERT_LE(std::abs(double{back[i]} - x[i]),
                      format.float8 ? std::max(std::abs(x[i]) / 16.0, scale / 1000) : steps * scale)
                << packed << ' ' << dtype << ' ' << x[i];
          }
        }
      }
    }
  }
}

TEST_P(PackedRows, InfinityOrNanMakesNanOfAllThatShareItsScale) {
  constexpr size_t kElements = 300;
  for (const tw_dtype packed : kPackedTypes) {
    for (const tw_dtype dtype : kRowTypes) {
      for (const float bad : {INFINITY, -INFINITY, NAN, -NAN}) {
        Floats x = rounded(gaussian(kElements), dtype);
        const size_t place = random_() % kElements;
        x[place] = bad;
        expect_as_defined(packed, x, dtype);
        const Bytes row = quantize(packed, x, dtype);
        const tw_term term{row.data(), 0.5F, packed};
        Row back(dtype, kElements);
        EXPECT_EQ(cpu::sum(back.data(), dtype, &term, 1, kElements, {}), dtype != TW_FLOAT32);
        const size_t span = Format(packed, kElements).span;
        for (size_t i = 0; i < kElements; ++i) {
          ASSERT_EQ(std::isnan(back.value(i)), i / span == place / span);
        }
      }
    }
  }
}

TEST_P(PackedRows, SumsMixPackedAndNativeTermsByFusedMultiplyAdd) {
  for (int trial = 0; trial < 300; ++trial) {
    const size_t elements = 1 + (random_() % (trial % 2 == 0 ? 40 : 1200));
    const tw_dtype dtype = kRowTypes[random_() % 3];
    std::vector<tw_term> terms(1 + (random_() % 6));
    std::vector<Bytes> packed_rows(terms.size());
    std::vector<Row> native_rows;
    native_rows.reserve(terms.size());
    Floats expected(elements, -0.0F);
    for (size_t k = 0; k < terms.size(); ++k) {
      tw_term& term = terms[k];
      term.weight = gaussian(1)[0];
      if (random_() % 4 == 0) {
        term.dtype = kRowTypes[random_() % 3];
        Row& row = native_rows.emplace_back(term.dtype, elements, random_() % 64);
        term.row = row.data();
        for (size_t i = 0; i < elements; ++i) {
          row.set(i, ordinary_bits(random_(), term.dtype));
          expected[i] = std::fma(term.weight, row.value(i), expected[i]);
        }
        continue;
      }
      term.dtype = kPackedTypes[random_() % 4];
      const Format format(term.dtype, elements);
      Floats x = gaussian(elements);
      for (float& value : x) value *= random_() % 4 == 0 ? 1e-4F : 1;  // FP8's subnormals too
      const Bytes& row = packed_rows[k] = format.pack(x, TW_FLOAT32);
      term.row = row.data();
      for (size_t i = 0; i < elements; ++i) {
        expected[i] =
            std::fma(format.value(row, i), format.scale(row, i) * term.weight, expected[i]);
      }
    }
    Row target(dtype, elements, trial % 3 == 0 ? random_() % 64 : 0);
    target.set(elements, 0x1234);
    const cpu::SumHints hints{random_() % 2 == 0, terms.data(), random_() % terms.size()};
    EXPECT_FALSE(cpu::sum(target.data(), dtype, terms.data(), terms.size(), elements, hints));
    cpu::drain_streams();
    for (size_t i = 0; i < elements; ++i) ASSERT_TRUE(target.holds(i, expected[i])) << trial;
    ASSERT_EQ(target.bits(elements), 0x1234U);
  }
}

TEST_P(PackedRows, AHugeScaleTimesAHugeWeightOverflowsOnlyTheLargeValues) {
  for (const tw_dtype packed : {TW_FP8_ROW, TW_FP8_GROUPS}) {
    Floats x(256, 0x1p110F);
    x[200] = 448 * 0x1p110F;
    x[201] = 0;
    Floats expected(256, 0x1p124F);
    expected[200] = INFINITY;
    expected[201] = 0;
    EXPECT_EQ(dequantize(packed, quantize(packed, x, TW_FLOAT32), 256, 0x1p14F), expected);
  }
}

FOR_INSTRUCTION_SETS(PackedRows);

}  // namespace
}  // namespace tilewire::test
