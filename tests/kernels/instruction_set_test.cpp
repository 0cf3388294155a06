// Every instruction set that this CPU has must give the bits that the definitions ask for.
#include <bit>
#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "instruction_sets.hpp"

namespace tilewire::test {
namespace {

class InstructionSet : public OnEachInstructionSet {
 protected:
  static void expect_conversion(Row& source, tw_dtype from, tw_dtype to, size_t elements) {
    Row target(to, elements);
    const tw_term term{source.data(), 1.0F, from};
    cpu::sum(target.data(), to, &term, 1, elements, {});
    for (size_t i = 0; i < elements; ++i) {
      ASSERT_TRUE(target.holds(i, source.value(i)))
          << std::hex << source.bits(i) << " became " << target.bits(i);
    }
  }
};

TEST_P(InstructionSet, WidensEverySixteenBitValueExactly) {
  for (const tw_dtype dtype : {TW_FLOAT16, TW_BFLOAT16}) {
    Row all(dtype, 1 << 16);
    for (size_t bits = 0; bits < 1 << 16; ++bits) all.set(bits, bits);
    expect_conversion(all, dtype, TW_FLOAT32, 1 << 16);
    expect_conversion(all, dtype, dtype, 1 << 16);
  }
}

TEST_P(InstructionSet, RoundsToNearestEvenAtAndBesideEveryTie) {
  // Both types' ties, those between float16's subnormals too, have their low 12 bits clear.
  constexpr size_t kGrid = 1 << 20;
  for (const uint32_t nudge : {0U, 1U, ~0U}) {
    Row floats(TW_FLOAT32, kGrid);
    for (uint32_t i = 0; i < kGrid; ++i) floats.set(i, (i << 12) + nudge);
    expect_conversion(floats, TW_FLOAT32, TW_FLOAT16, kGrid);
    expect_conversion(floats, TW_FLOAT32, TW_BFLOAT16, kGrid);
  }
}

TEST_P(InstructionSet, SumsByFusedMultiplyAddAtAnyLengthAndAlignment) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): tests repeat
  for (int trial = 0; trial < 1500; ++trial) {
    const size_t elements = 1 + (random() % (trial % 2 == 0 ? 40 : 1200));
    const tw_dtype dtype = kRowTypes[random() % 3];
    std::vector<Row> rows;
    rows.reserve(8);
    std::vector<tw_term> terms(random() % 9);
    std::vector<float> expected(elements, terms.empty() ? 0.0F : -0.0F);
    for (tw_term& term : terms) {
      term.dtype = random() % 4 == 0 ? kRowTypes[random() % 3] : dtype;
      term.weight =
          std::bit_cast<float>(static_cast<uint32_t>(ordinary_bits(random(), TW_FLOAT32)));
      Row& row = rows.emplace_back(term.dtype, elements, random() % 64);
      term.row = row.data();
      for (size_t i = 0; i < elements; ++i) {
        row.set(i, ordinary_bits(random(), term.dtype));
        expected[i] = std::fma(term.weight, row.value(i), expected[i]);
      }
    }
    Row target(dtype, elements, trial % 3 == 0 ? random() % 64 : 0);
    target.set(elements, 0x1234);
    const std::vector<tw_term> next(random() % 4, {target.data(), 1.0F, dtype});
    const cpu::SumHints hints{random() % 2 == 0, next.data(), next.size()};
    EXPECT_FALSE(cpu::sum(target.data(), dtype, terms.data(), terms.size(), elements, hints));
    cpu::drain_streams();
    for (size_t i = 0; i < elements; ++i) ASSERT_TRUE(target.holds(i, expected[i])) << trial;
    ASSERT_EQ(target.bits(elements), 0x1234U);
  }
}

TEST_P(InstructionSet, ReportsOverflowWhereverItHappens) {
  constexpr size_t kElements = 150;
  for (const tw_dtype dtype : {TW_FLOAT16, TW_BFLOAT16}) {
    const double ulp = largest(dtype) - decode(encode(largest(dtype), dtype) - 1, dtype);
    const uint64_t tie = encode(-largest(dtype) - (ulp / 2), TW_FLOAT32);
    for (size_t place = 0; place < kElements; ++place) {
      Row source(TW_FLOAT32, kElements);
      Row target(dtype, kElements);
      const tw_term term{source.data(), 1.0F, TW_FLOAT32};
      source.set(place, tie - 1);
      ASSERT_FALSE(cpu::sum(target.data(), dtype, &term, 1, kElements, {}));
      source.set(place, tie);
      ASSERT_TRUE(cpu::sum(target.data(), dtype, &term, 1, kElements, {}));
    }
  }
}

TEST_P(InstructionSet, StreamsExactlyTheRowAtAnyAlignment) {
  std::string source(300, '\0');
  for (size_t i = 0; i < source.size(); ++i) source[i] = static_cast<char>('a' + (i % 23));
  for (size_t offset = 0; offset < 64; ++offset) {
    for (size_t bytes = 0; bytes < source.size(); bytes += 7) {
      std::string memory(1024, '.');
      std::string expected = memory;
      expected.replace(offset, bytes, source, 0, bytes)
          .replace(500 + offset, bytes, source, 0, bytes);
      void* const targets[] = {&memory[offset], &memory[500 + offset]};
      cpu::fan_out(targets, 2, source.data(), bytes, true);
      cpu::drain_streams();
      ASSERT_EQ(memory, expected);
    }
  }
}

FOR_INSTRUCTION_SETS(InstructionSet);

}  // namespace
}  // namespace tilewire::test
