// Each side of a queue pair alone: Ascend950's entries, their decoder, and a CPU's engine.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#include "comm/cpu_queue.hpp"
#include "devices/sim/wqe.hpp"
#include "support/noise.hpp"
#include "tilewire/host/coherent.hpp"
#include "tilewire/kernels/queue_pair.hpp"

namespace tilewire::test {
namespace {

using kernels::QueuePair;
using kernels::RemoteWrite;
using sim::Block;
using Format = kernels::Ascend950QueueFormat;

const void* address(uint64_t number) { return std::bit_cast<const void*>(number); }

// One queue pair of Ascend950's, and a Core that only notes its doorbells and faults.
struct Rig : host::CoherentOps {
  using QueueFormat = Format;

  explicit Rig(uint32_t depth, uint32_t head = 0) : entries(depth), completions(depth) {
    view = {{entries.data(), &heads, &tail, &record, depth, head},
            &peer,
            1,
            completions.data(),
            &receipts,
            &completion_tail};
  }

  static void doorbell(void* list, uint32_t value, Place /*place*/) {
    static_cast<std::vector<uint32_t>*>(list)->push_back(value);
  }
  static bool assist(void* /*doorbell*/) { return false; }
  void fault(const char* /*what*/, uint32_t code, Place /*place*/) { faults.push_back(code); }

  [[nodiscard]] Block block(size_t slot) const { return std::bit_cast<Block>(entries[slot]); }
  // A little-endian field.
  [[nodiscard]] uint64_t field(size_t slot, size_t offset, size_t bytes) const {
    uint64_t value = 0;
    std::memcpy(&value, &block(slot).at(offset), bytes);
    return value;
  }
  void complete(uint16_t last_block, uint64_t status = 0, uint64_t substatus = 0) {
    const uint64_t owner = completed / entries.size() % 2 == 0 ? 4 : 0;
    completions[completed++ % entries.size()].words[0] =
        owner | substatus << 16 | status << 24 | uint64_t{last_block} << 32;
  }

  std::vector<Format::Entry> entries;
  std::vector<Format::Entry> completions;
  kernels::RemoteEnd peer{
      {0x1716151413121110, 0x1F1E1D1C1B1A1918}, 0x7000'0000'0000, 0xABCDEF, 0x0FEDCB99};
  uint64_t tail = 0;
  uint64_t record = 0;
  uint64_t completion_tail = 0;
  size_t completed = 0;
  kernels::QueueView view{};
  QueuePair queue{{&view, 1, 0}, 0};
  std::vector<uint32_t> heads;
  std::vector<uint32_t> receipts;
  std::vector<uint32_t> faults;
};

TEST(Ascend950Work, AWriteHasTheDocumentedBytes) {
  Rig rig(16384, 0x1234);
  ASSERT_TRUE(rig.queue.post(rig, {0, 0x0102, address(0x1122334455667788), 0x0A0B0C0D}));
  const Block expected = {
      0x34, 0x12, 0x22, 0xB0, 0,    3,    0,    0,     // head, flags, token, target, owner; opcode
      0xEF, 0xCD, 0xAB, 1,    0xCB, 0xED, 0x0F, 0,     // tpn, SGE count; token id
      0x10, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x17,  // EID
      0x18, 0x19, 0x1A, 0x1B, 0x1C, 0x1D, 0x1E, 0x1F,  //
      0,    0,    0,    0,    0,    0,    0,    0,     // token value
      0x02, 0x01, 0,    0,    0,    0x70, 0,    0,     // remote address
      0x0D, 0x0C, 0x0B, 0x0A, 0,    0,    0,    0,     // length, token
      0x88, 0x77, 0x66, 0x55, 0x44, 0x33, 0x22, 0x11};
  EXPECT_EQ(rig.block(0x1234), expected);
}

TEST(Ascend950Work, ANotifyAtTheEndOfTheRingGoesOnAtItsStart) {
  Rig rig(8, UINT32_MAX);  // An odd lap, and the counter's last.
  ASSERT_TRUE(rig.queue.post(rig, {0, 64, address(0x5000), 100, 0x80, 0xF1F2F3F4F5F6F7F8}));
  ASSERT_TRUE(rig.queue.post(rig, {0, 0, address(0x5000), 1}));
  rig.queue.ring(rig);
  EXPECT_EQ(rig.field(7, 0, 8), 0x0500'3022'0007U);
  EXPECT_EQ(rig.field(7, 40, 8), 0x7000'0000'0040U);
  EXPECT_EQ(rig.field(7, 48, 8), 0xFEDCBU);
  EXPECT_EQ(rig.field(7, 56, 8), 0x7000'0000'0080U);
  const Block second = {0xF8, 0xF7, 0xF6, 0xF5, 0xF4, 0xF3, 0xF2, 0xF1, 0, 0, 0, 0, 0,
                        0,    0,    0,    100,  0,    0,    0,    0,    0, 0, 0, 0, 0x50};
  EXPECT_EQ(rig.block(0), second);
  EXPECT_EQ(rig.field(1, 0, 4), 0xB022'0001U);  // The owner bit has turned.
  EXPECT_EQ(rig.heads, std::vector<uint32_t>{2});
}

TEST(Ascend950Work, ABatchTakesOneDoorbellAndNothingTakesNone) {
  Rig rig(8);
  ASSERT_TRUE(rig.queue.post(rig, {0, 0, nullptr, 0}));
  EXPECT_TRUE(rig.queue.quiet(rig));
  for (int i = 0; i < 3; ++i) ASSERT_TRUE(rig.queue.post(rig, {0, 0, address(64), 1}));
  EXPECT_TRUE(rig.heads.empty());
  rig.queue.ring(rig);
  rig.queue.ring(rig);
  EXPECT_EQ(rig.heads, std::vector<uint32_t>{3});
}

TEST(Ascend950Work, RoomIsCountedInBlocksAndComesWithCompletions) {
  Rig rig(4);
  const RemoteWrite notify{0, 0, address(64), 1, 0, 1};
  ASSERT_TRUE(rig.queue.post(rig, notify));
  const uint64_t ticket = rig.queue.posted();
  EXPECT_FALSE(rig.queue.post(rig, notify));
  EXPECT_EQ(rig.heads, std::vector<uint32_t>{2});
  EXPECT_TRUE(rig.queue.post(rig, {0, 0, address(64), 1}));
  EXPECT_FALSE(rig.queue.done(rig, ticket));
  rig.complete(1);
  EXPECT_TRUE(rig.queue.post(rig, notify));
  EXPECT_TRUE(rig.queue.done(rig, ticket));
  EXPECT_FALSE(rig.queue.quiet(rig));
  rig.complete(2);
  rig.complete(4);  // The index is taken modulo the depth.
  EXPECT_TRUE(rig.queue.quiet(rig));
  EXPECT_EQ(rig.receipts, (std::vector<uint32_t>{1, 3}));
}

TEST(Ascend950Work, ALongWriteIsCutAt256MiBAndItsWordWaitsForTheOtherParts) {
  constexpr size_t kMost = size_t{256} << 20;
  Rig rig(4);
  const RemoteWrite write{0, 8, address(64), (4 * kMost) + 5, 0, 1};
  EXPECT_FALSE(rig.queue.post(rig, write));  // It outgrows the ring.
  for (uint16_t part = 0; part < 3; ++part) rig.complete(part);
  EXPECT_FALSE(rig.queue.post(rig, write));
  for (size_t part = 0; part < 4; ++part) {
    EXPECT_EQ(rig.field(part, 5, 1), 3U);
    EXPECT_EQ(rig.field(part, 40, 8), rig.peer.arena + 8 + (part * kMost));
    EXPECT_EQ(rig.field(part, 48, 8), kMost);
    EXPECT_EQ(rig.field(part, 56, 8), 64 + (part * kMost));
  }
  rig.complete(3);
  ASSERT_TRUE(rig.queue.post(rig, write));
  EXPECT_EQ(rig.field(0, 5, 1), 5U);
  EXPECT_EQ(rig.field(1, 16, 8), 5U);
  EXPECT_EQ(rig.field(1, 24, 8), 64 + (4 * kMost));
}

TEST(Ascend950Work, AFailedCompletionIsAFaultAndNeverDone) {
  Rig rig(4);
  ASSERT_TRUE(rig.queue.post(rig, {0, 0, address(64), 1}));
  rig.complete(0, 0x12, 0x34);
  EXPECT_FALSE(rig.queue.quiet(rig));
  EXPECT_EQ(rig.faults, std::vector<uint32_t>{0x1234});
}

TEST(SimDecoder, NoticesEveryBitOfAnEntry) {
  Rig rig(8, 15);
  const sim::Port port{0};
  sim::Eid reversed = port.eid();
  std::ranges::reverse(reversed);
  std::memcpy(&rig.peer.port, reversed.data(), reversed.size());
  rig.peer.path = port.tpn(5);
  rig.peer.token = port.token_id();
  ASSERT_TRUE(rig.queue.post(rig, {0, 64, address(0x5000), 100, 128, 77}));
  std::array blocks = {rig.block(7), rig.block(0)};
  const auto read = [&] {
    const sim::Work work = sim::decode_work(blocks[0], blocks[1], 15, 8, 5, 1);
    const auto notify = work.notify.value();
    return std::array{work.target, work.source, work.bytes, notify.address, notify.value};
  };
  const std::array<uint64_t, 5> meant = {rig.peer.arena + 64, 0x5000, 100, rig.peer.arena + 128,
                                         77};
  ASSERT_EQ(read(), meant);
  for (size_t bit = 0; bit < 8 * sizeof(blocks); ++bit) {
    uint8_t& byte = blocks.at(bit / 512).at(bit / 8 % 64);
    byte ^= 1 << (bit % 8);
    try {
      EXPECT_NE(read(), meant) << "bit " << bit;
    } catch (const Failure& fault) {
      EXPECT_EQ(fault.status(), TW_DEVICE_FAULT);
    }
    byte ^= 1 << (bit % 8);
  }
}

// Rank 0's queue pair among three arenas, of which the last is on another host.
class CpuEngine : public testing::Test, protected Network {
 protected:
  static constexpr size_t kArenaBytes = 4096;
  static constexpr size_t kFree = 2048;  // after the control words
  static constexpr uint32_t kFar = 2;

  struct Loan {
    Write write;
    Lender* lender;
  };

  [[nodiscard]] bool reaches(uint32_t peer) const override { return peer == kFar; }
  void lend(const Write& write, Lender& lender) override {
    loans_.push_back({write, &lender});
    if (returns_at_once_) lender.take_back();
  }
  bool poll() override { return ++polls_, false; }

  [[nodiscard]] char* place(uint32_t rank, size_t offset = kFree) const {
    return routes_.link.direct(rank, offset);
  }

  std::vector<uint64_t> arenas_ = std::vector<uint64_t>(3 * kArenaBytes / sizeof(uint64_t));
  std::vector<Loan> loans_;
  bool returns_at_once_ = false;
  int polls_ = 0;
  std::string failure_;
  CpuQueue::Routes routes_{{reinterpret_cast<char*>(arenas_.data()), kArenaBytes, 0, 3},
                           this,
                           [this](const Failure& fault) { failure_ = fault.what(); }};
  // The doorbell's 32 bits soon wrap.
  std::unique_ptr<CpuQueue> engine_ = std::make_unique<CpuQueue>(routes_, UINT32_MAX - 1);
  kernels::QueueView view_ = engine_->view();
  QueuePair queue_{{&view_, 1, 0}, 0};
  host::CoherentOps core_;
};

TEST_F(CpuEngine, WritesToItsHostAtTheDoorbellAndLendsTheRestInOrder) {
  fill_pattern(place(0), 1, 100);
  ASSERT_TRUE(queue_.post(core_, {kFar, 7, place(0), 100}));
  ASSERT_TRUE(queue_.post(core_, {1, kFree + 9, place(0), 100, kFree, 42}));
  ASSERT_TRUE(queue_.post(core_, {kFar, 0, nullptr, 0, 64, 43}));
  EXPECT_TRUE(loans_.empty());
  queue_.ring(core_);
  EXPECT_TRUE(has_pattern(place(1) + 9, 1, 100));
  EXPECT_EQ(*routes_.link.direct<uint64_t>(1, kFree), 42U);
  const auto fields = [&](size_t i) {
    const Write& write = loans_.at(i).write;
    return std::tuple(write.peer, write.offset, write.source, write.bytes, write.word, write.value);
  };
  EXPECT_EQ(fields(0), std::tuple(kFar, 7U, place(0), 100U, kNoWord, 0U));
  EXPECT_EQ(fields(1), std::tuple(kFar, 0U, nullptr, 0U, 64U, 43U));
  EXPECT_EQ(std::count(place(kFar, 0), place(kFar, kArenaBytes), 0), kArenaBytes);
}

TEST_F(CpuEngine, ATicketIsDoneOnlyWhenAllItsLoansAreBackInWhateverOrder) {
  std::array<uint64_t, 3> tickets{};
  for (uint64_t& ticket : tickets) {
    ASSERT_TRUE(queue_.post(core_, {kFar, 0, place(0), 1}));
    ticket = queue_.posted();
  }
  EXPECT_FALSE(queue_.quiet(core_));
  EXPECT_GT(polls_, 0);
  loans_[2].lender->take_back();
  EXPECT_FALSE(queue_.done(core_, tickets[0]));
  std::thread([&] { loans_[0].lender->take_back(); }).join();
  EXPECT_TRUE(queue_.done(core_, tickets[0]));
  EXPECT_FALSE(queue_.done(core_, tickets[1]));
  loans_[1].lender->take_back();
  EXPECT_TRUE(queue_.quiet(core_));
}

TEST_F(CpuEngine, AFullRingRingsItselfAndHasRoomOnceALoanIsBack) {
  const RemoteWrite write{kFar, 0, place(0), 1};
  size_t posted = 0;
  while (queue_.post(core_, write)) ++posted;
  EXPECT_EQ(posted, CpuQueue::kDepth - 1);
  ASSERT_EQ(loans_.size(), posted);
  loans_[0].lender->take_back();
  EXPECT_TRUE(queue_.post(core_, write));
  EXPECT_FALSE(queue_.post(core_, write));
}

TEST_F(CpuEngine, ANetworkThatSendsAtOnceNeverFillsTheRingOrIsPolled) {
  returns_at_once_ = true;
  for (int i = 0; i < 1000; ++i) ASSERT_TRUE(queue_.post(core_, {kFar, 0, place(0), 1}));
  EXPECT_TRUE(queue_.quiet(core_));
  EXPECT_EQ(loans_.size(), 1000U);
  EXPECT_EQ(polls_, 0);
}

TEST_F(CpuEngine, WhatWasNeverRungIsForgottenByTheNextOwner) {
  ASSERT_TRUE(queue_.post(core_, {kFar, 1, place(0), 1}));
  QueuePair next({&view_, 1, 0}, 0);
  ASSERT_TRUE(next.post(core_, {kFar, 2, place(0), 1}));
  next.ring(core_);
  ASSERT_EQ(loans_.size(), 1U);
  EXPECT_EQ(loans_[0].write.offset, 2U);
}

TEST_F(CpuEngine, ABadWriteIsNeitherMadeNorDoneAndNorAreThoseAfterIt) {
  const std::vector<std::pair<RemoteWrite, const char*>> cases = {
      {{3, 0, place(0), 1}, "there are 3 ranks"},
      {{kFar, kArenaBytes - 1, place(0), 2}, "an arena has 4096 bytes"},
      {{kFar, SIZE_MAX, place(0), 2}, "an arena has 4096 bytes"},
      {{kFar, 0, place(0), 1, kArenaBytes}, "its word at 4096"},
      {{kFar, 0, place(0), 1, 4}, "its word at 4"},
      {{kFar, 0, place(0, kArenaBytes - 1), 2}, "its source is outside"}};
  for (const auto& [write, reason] : cases) {
    engine_ = std::make_unique<CpuQueue>(routes_, 0);
    view_ = engine_->view();
    QueuePair queue({&view_, 1, 0}, 0);
    ASSERT_TRUE(queue.post(core_, write));
    ASSERT_TRUE(queue.post(core_, {kFar, 0, place(0), 1}));
    EXPECT_FALSE(queue.quiet(core_));
    EXPECT_TRUE(std::exchange(failure_, "").contains(reason)) << reason;
    EXPECT_TRUE(loans_.empty());
  }
}

}  // namespace
}  // namespace tilewire::test
