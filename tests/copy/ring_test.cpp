// The ring and its entries, with the test in the engine's place.
#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <random>
#include <vector>

#include "devices/sim/sqe.hpp"
#include "support/noise.hpp"
#include "tilewire/host/coherent.hpp"
#include "tilewire/kernels/copy.hpp"
#include "tilewire/kernels/serial_ops.hpp"

namespace tilewire::test {
namespace {

using kernels::Ascend950Format;
using kernels::Copy;
using kernels::CopyEvent;
using kernels::CpuFormat;
using Bytes = std::array<uint8_t, 64>;

// One channel, and a Core that only notes its doorbells.
template <class Format>
struct Rig : kernels::SerialOps, host::CoherentOps {
  using CopyFormat = Format;

  explicit Rig(uint32_t depth, uint64_t start = 0, uint32_t skew = 0)
      : entries(depth), payloads(depth), tail(start), record(start) {
    view.ring = {entries.data(), this, &tail, &record, depth, skew};
    view.payloads = payloads.data();
  }

  void doorbell(void* /*doorbell*/, uint32_t value, Place /*place*/) { rung.push_back(value); }
  static bool assist(void* /*doorbell*/) { return false; }

  bool submit(const std::vector<Copy>& copies, CopyEvent& event) {
    return kernels::CopyChannel({&view, 1}, 0).submit(*this, copies.data(), copies.size(), event);
  }

  std::vector<typename Format::Entry> entries;
  std::vector<Ascend950Format::Entry> payloads;
  uint64_t tail;
  uint64_t record;
  kernels::ChannelView view{};
  std::vector<uint32_t> rung;
};

void* address(uint64_t number) { return std::bit_cast<void*>(number); }

Bytes bytes_of(const Ascend950Format::Entry& entry) { return std::bit_cast<Bytes>(entry); }

// The little-endian field of an entry.
uint64_t field(const Ascend950Format::Entry& entry, size_t offset, size_t bytes) {
  uint64_t value = 0;
  while (bytes-- > 0) value = value << 8 | bytes_of(entry).at(offset + bytes);
  return value;
}

TEST(Ascend950Entries, DataEntryHasTheDocumentedBytes) {
  Rig<Ascend950Format> rig(8);
  rig.view.stream_id = 0xBEEF;
  rig.view.task_skew = 0x1234;
  CopyEvent event;
  ASSERT_TRUE(
      rig.submit({{address(0x1122334455667788), address(0x0102030405060708), 0xA1B2C3D4}}, event));
  const Bytes expected = {
      11,   0,    0,    0,    0xEF, 0xBE, 0x34, 0x12,  // type, control; stream id, task id
      0,    0,    0,    0,    0,    0,    254,  0,     // kernel credit
      0x00, 0x0F, 0,    0,    0,    0,    0,    0x30,  // opcode and flags; QoS
      0,    0,    0,    0,    0,    0,    0,    0,     //
      0x08, 0x07, 0x06, 0x05, 0x04, 0x03, 0x02, 0x01,  // source
      0x88, 0x77, 0x66, 0x55, 0x44, 0x33, 0x22, 0x11,  // destination
      0xD4, 0xC3, 0xB2, 0xA1, 0,    0,    0,    0,     // length
      0,    0,    0,    0,    0,    0,    0,    0};
  EXPECT_EQ(bytes_of(rig.entries[0]), expected);
}

TEST(Ascend950Entries, CompletionEntryCopiesALineFromItsPayloadToTheRecord) {
  Rig<Ascend950Format> rig(8);
  rig.view.stream_id = 7;
  CopyEvent event;
  const Copy copy{address(0x1000), address(0x2000), 1};
  ASSERT_TRUE(rig.submit({copy, copy}, event));

  Bytes expected = {11, 0, 0,   0, 7, 0,    2, 0, 0, 0, 0, 0,
                    0,  0, 254, 0, 0, 0x0F, 0, 0, 0, 0, 0, 0x30};
  const std::array<const void*, 2> sides = {&rig.payloads[2], &rig.record};
  std::memcpy(&expected[32], static_cast<const void*>(sides.data()), 16);
  expected[48] = 64;
  EXPECT_EQ(bytes_of(rig.entries[2]), expected);
  EXPECT_EQ(bytes_of(rig.payloads[2]), Bytes{3});
  EXPECT_EQ(event.value(), 3);
  EXPECT_EQ(rig.rung, std::vector<uint32_t>{3});
}

TEST(Ascend950Entries, TaskIdsAndTheTailWrapApart) {
  // Position 65535 lies in the last of 5 slots.
  Rig<Ascend950Format> rig(5, 65535, 4);
  CopyEvent event;
  const Copy copy{address(0x1000), address(0x2000), 64};
  ASSERT_TRUE(rig.submit({copy, copy}, event));
  EXPECT_EQ(field(rig.entries[4], 6, 2), 65535);
  EXPECT_EQ(field(rig.entries[0], 6, 2), 0);
  EXPECT_EQ(field(rig.entries[1], 6, 2), 1);
  EXPECT_EQ(rig.rung, std::vector<uint32_t>{2});
}

TEST(Ascend950Entries, ACopyPastTheLengthFieldIsSplitAndAnEmptyOneTakesNoEntry) {
  constexpr uint64_t kMost = 0xFFFFFFFF;
  constexpr uint64_t kTarget = uint64_t{1} << 40;
  Rig<Ascend950Format> rig(8);
  CopyEvent event;
  ASSERT_TRUE(
      rig.submit({{nullptr, nullptr, 0}, {address(kTarget), address(1), 2 * kMost + 9}}, event));
  for (size_t i = 0; i < 3; ++i) {
    EXPECT_EQ(field(rig.entries[i], 32, 8), 1 + i * kMost);
    EXPECT_EQ(field(rig.entries[i], 40, 8), kTarget + i * kMost);
    EXPECT_EQ(field(rig.entries[i], 48, 8), i < 2 ? kMost : 9);
  }
  EXPECT_EQ(rig.rung, std::vector<uint32_t>{4});
}

TEST(Ascend950Entries, TheSimulatorRefusesAnyWrongBitOutsideAddressesAndLength) {
  const kernels::ChannelView view{.ring = {}, .payloads = nullptr, .stream_id = 7, .task_skew = 9};
  const Bytes sound = bytes_of(Ascend950Format::data(view, 1, {address(500), address(100), 30}));
  const sim::Decoded copy = sim::decode(sound, 7, 10);
  EXPECT_EQ(std::tuple(copy.target.begin, copy.source.begin, copy.source.size()),
            std::tuple(500, 100, 30));
  for (size_t bit = 0; bit < 8 * sound.size(); ++bit) {
    if (bit / 8 >= 32 && bit / 8 < 52) continue;
    Bytes spoilt = sound;
    spoilt[bit / 8] ^= 1 << bit % 8;
    EXPECT_THROW(sim::decode(spoilt, 7, 10), Failure) << bit;
  }
  for (const Copy& bad : {Copy{address(500), address(100), 0}, Copy{nullptr, address(100), 1},
                          Copy{address(101), address(100), 2}}) {
    EXPECT_THROW(sim::decode(bytes_of(Ascend950Format::data(view, 1, bad)), 7, 10), Failure);
  }
}

TEST(Ring, FullPushesBackAndWritesNothing) {
  Rig<Ascend950Format> rig(6);
  const Copy copy{address(0x1000), address(0x2000), 8};
  CopyEvent first;
  CopyEvent refused;
  ASSERT_TRUE(rig.submit({copy, copy}, first));
  const auto before = rig.entries;
  EXPECT_FALSE(rig.submit({copy, copy}, refused));  // 3 entries, and 2 of the 5 are free.
  EXPECT_EQ(std::memcmp(before.data(), rig.entries.data(), 6 * sizeof(before[0])), 0);
  EXPECT_EQ(rig.rung.size(), 1);

  EXPECT_FALSE(first.done(rig));
  rig.record = 3;
  EXPECT_TRUE(first.done(rig));
  EXPECT_FALSE(refused.done(rig));
  EXPECT_TRUE(rig.submit({copy, copy}, refused));
  EXPECT_EQ(rig.rung, (std::vector<uint32_t>{3, 0}));
}

// The test executes one entry at a time. Copies are told apart by their lengths.
struct SlowRig : Rig<CpuFormat> {
  SlowRig(uint32_t depth, uint64_t start, uint32_t skew)
      : Rig(depth, start, skew), head((start + skew) % depth) {}

  std::vector<Copy> draw_batch(std::mt19937& random) {
    std::vector<Copy> copies(random() % (2 * entries.size()));
    for (Copy& copy : copies) {
      if (random() % 8 == 0) continue;
      copy = {address(0x1000), address(0x2000), submitted.size() + 1};
      submitted.push_back(copy.bytes);
    }
    return copies;
  }

  // False if there is none.
  bool execute_one() {
    if (rung.empty() || head == rung.back()) return false;
    const CpuFormat::Entry& entry = entries[head];
    if (entry.record != 0) record = entry.record;
    if (entry.record == 0) executed.push_back(entry.copy.bytes);
    head = (head + 1) % entries.size();
    return true;
  }

  size_t head;
  std::vector<size_t> submitted;
  std::vector<size_t> executed;
};

// The engine moves only when it must, so a slot that was overwritten would lose its copy.
TEST(Ring, DeliversEveryBatchInOrderAtAnyDepth) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const uint32_t depth = 3 + seed % 9;
    SlowRig rig(depth, seed % 2 * ((uint64_t{1} << 32) - 20), seed % depth);
    for (int batch = 1; batch <= 20; ++batch) {
      const std::vector<Copy> copies = rig.draw_batch(random);
      const size_t doorbells = rig.rung.size();
      CopyEvent event;
      while (!rig.submit(copies, event)) ASSERT_TRUE(rig.execute_one());
      ASSERT_TRUE(copies.size() + 2 > depth || rig.rung.size() == doorbells + 1);
      if (batch % 4 != 0) continue;
      while (!event.done(rig)) ASSERT_TRUE(rig.execute_one());
      ASSERT_EQ(rig.executed, rig.submitted);
    }
  }
}

TEST(Ring, AChannelThatTheViewLacksCopiesPlainly) {
  Rig<CpuFormat> rig(4);
  const auto source = pattern(1, 77);
  std::vector<std::byte> target(77);
  CopyEvent event;
  ASSERT_TRUE(kernels::CopyChannel({&rig.view, 1}, 1)
                  .submit(rig, {target.data(), source.data(), 77}, event));
  EXPECT_TRUE(event.done(rig));
  EXPECT_EQ(target, source);
  EXPECT_TRUE(rig.rung.empty());
}

}  // namespace
}  // namespace tilewire::test
