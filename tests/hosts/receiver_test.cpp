// The receiving end of the transport, given messages that UCX over TCP would never bring.
#include "transports/ucx/module/receiver.hpp"

#include <gtest/gtest.h>

#include <string>

namespace tilewire::ucx {
namespace {

constexpr size_t kFirst = 16;
constexpr size_t kArenaBytes = 64;
constexpr Digest kKey{1, 2, 3};

class Receiving : public testing::Test, public Receiver::Owner {
 public:
  static Header header_of(uint64_t number, std::initializer_list<Operation> operations) {
    Header header{.key = kKey, .source = 1, .number = number};
    for (const Operation& operation : operations) header.operations.at(header.count++) = operation;
    return header;
  }

  bool give(const Header& header, std::string data, size_t header_bytes = 0) {
    const std::span raw(reinterpret_cast<const std::byte*>(&header),
                        header_bytes != 0 ? header_bytes : header.bytes());
    return receiver.receive(raw, data.data(), data.size(), false);
  }
  bool announce(const Header& header) {
    return receiver.receive(std::as_bytes(std::span(&header, 1)).first(header.bytes()), this,
                            header.operations[0].bytes, true);
  }

  [[nodiscard]] std::string text() const { return arena.data() + kFirst; }
  [[nodiscard]] bool untouched() const { return arena == decltype(arena){}; }

  void answer(uint32_t /*peer*/, const char* source, size_t bytes) override {
    answers.emplace_back(source, bytes);
  }
  void fetch(uint32_t /*peer*/, void* /*rendezvous*/, char* target, size_t /*bytes*/) override {
    fetching = target;
  }
  void decline(void* /*rendezvous*/) override { ++declined; }
  void refuse(uint32_t /*peer*/) override { ++refused; }

  // The receiver gets only the first half.
  alignas(uint64_t) std::array<char, 2 * kArenaBytes> arena{};
  Bell bell;
  Receiver receiver{*this, kKey, {{arena.data(), kArenaBytes}, kFirst, &bell}, 2};
  std::vector<std::string> answers;
  char* fetching = nullptr;
  int declined = 0;
  int refused = 0;
};

TEST_F(Receiving, HoldsEarlyMessagesUntilTheirTurn) {
  give(header_of(3, {{Verb::kPut, 1, kFirst}, {Verb::kSignal, 0, kArenaBytes - 8, 9}}), "d");
  give(header_of(1, {{Verb::kPut, 2, kFirst}}), "bb");
  give(header_of(2, {{Verb::kGet, 3, kFirst}}), "");
  EXPECT_TRUE(untouched());
  give(header_of(0, {{Verb::kPut, 3, kFirst}}), "aaa");
  EXPECT_EQ(text(), "dba");
  EXPECT_EQ(answers, std::vector<std::string>{"bba"});
  EXPECT_EQ(arena[kArenaBytes - 8], 9);
  EXPECT_EQ(receiver.received(1), 4U);
  EXPECT_EQ(refused, 0);
}

TEST_F(Receiving, HoldsAWordAndAllLaterMessagesUntilARendezvousHasLanded) {
  EXPECT_TRUE(announce(header_of(0, {{Verb::kPut, 2, kFirst}, {Verb::kSignal, 0, 32, 9}})));
  give(header_of(1, {{Verb::kPut, 1, kFirst}}), "b");
  EXPECT_TRUE(announce(header_of(3, {{Verb::kPut, 2, kFirst}})));
  EXPECT_TRUE(untouched());
  ASSERT_EQ(fetching, arena.data() + kFirst);
  std::fill_n(fetching, 2, 'a');
  receiver.fetched(1);
  EXPECT_EQ(text(), "ba");
  EXPECT_EQ(arena[32], 9);
  receiver.close(1);
  EXPECT_EQ(declined, 1);
}

TEST_F(Receiving, RefusesAWholeMessageIfAnyPartIsOutOfBounds) {
  const Operation sound{Verb::kPut, 1, kFirst};
  int count = 0;
  for (const Operation& bad : std::initializer_list<Operation>{
           {Verb::kPut, 2, kArenaBytes - 1},
           {Verb::kPut, 2, kFirst - 1},
           {Verb::kPut, 2, UINT64_MAX},
           {Verb::kGet, 2, kArenaBytes - 1},
           {Verb::kGet, 2, 0},
           {Verb::kSignal, 0, kArenaBytes, 1},
           {Verb::kSignal, 0, 0, 1},
           {Verb::kMark, 0, kFirst + 1, 1},
           {static_cast<Verb>(99), 0,
            kFirst}}) {  // NOLINT(clang-analyzer-optin.core.EnumCastOutOfRange)
    give(header_of(0, {sound, bad}), bad.verb == Verb::kPut ? "abc" : "a");
    EXPECT_EQ(refused, ++count);
  }
  give(header_of(0, {sound}), "");
  give(header_of(0, {sound}), "ab");
  Header overlong = header_of(0, {sound});
  overlong.count = UINT32_MAX;
  give(overlong, "a", sizeof(overlong));
  EXPECT_FALSE(announce(header_of(0, {{Verb::kPut, 2, kArenaBytes - 1}})));
  EXPECT_EQ(refused, count + 4);
  EXPECT_TRUE(untouched());
  EXPECT_TRUE(answers.empty());
}

TEST_F(Receiving, RefusesARepeatAndAnAnswerThatWasNotAskedFor) {
  give(header_of(0, {{Verb::kPut, 1, kFirst}}), "a");
  give(header_of(0, {{Verb::kPut, 1, kFirst}}), "b");
  give(header_of(1, {{Verb::kAnswer, 1}}), "c");
  std::string target = "..";
  receiver.expect(1, target.data(), 1);
  give(header_of(1, {{Verb::kAnswer, 2}}), "dd");
  EXPECT_EQ(refused, 3);
  EXPECT_EQ(text(), "a");
  EXPECT_EQ(target, "..");
}

TEST_F(Receiving, IgnoresWhatLacksTheKeyOrComesFromNoRankOrAClosedOne) {
  const Header sound = header_of(0, {{Verb::kPut, 1, kFirst}});
  Header stray = sound;
  stray.key.back() ^= 1;
  give(stray, "a");
  stray = sound;
  stray.source = 2;
  give(stray, "a");
  give(sound, "a", 3);
  receiver.close(1);
  give(sound, "a");
  EXPECT_TRUE(untouched());
  EXPECT_EQ(refused, 0);
}

}  // namespace
}  // namespace tilewire::ucx
