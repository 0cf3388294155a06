// Rank 0's meeting, with a caller that speaks its socket's language badly or not at all.
#include "bootstrap/meeting.hpp"

#include <gtest/gtest.h>

#include <array>
#include <deque>
#include <future>

namespace tilewire {
namespace {

class MeetingTest : public testing::Test {
 protected:
  MeetingTest() : host_({0, 2, job_}, kPatience, {}) {}

  void call_with(std::span<const uint32_t> words) {
    Socket& socket = callers_.emplace_back(job_);
    ASSERT_TRUE(socket.connect());
    if (!words.empty()) static_cast<void>(socket.send(std::as_bytes(words), {}));
  }

  std::vector<Letter> meet() {
    auto guest = std::async(std::launch::async, [this] {
      Letter letter;
      letter.body[0] = std::byte{7};
      Meeting({1, 2, job_}, kPatience, {}).all_gather(std::move(letter), {});
    });
    std::vector<Letter> letters = host_.all_gather({}, {});
    guest.get();
    return letters;
  }

 private:
  static constexpr Patience kPatience{20'000 * kNsPerMs};

  Digest job_ = random_digest();
  Meeting host_;
  std::deque<UnixSocket> callers_;
};

TEST_F(MeetingTest, IgnoresSilenceAndJunk) {
  call_with({});
  call_with(std::array{1U, 2U, 3U});
  EXPECT_EQ(meet().at(1).body[0], std::byte{7});
}

TEST_F(MeetingTest, RefusesAnotherProtocolVersion) {
  call_with(std::array{0x65726977U, kProtocol + 1});
  try {
    meet();
    FAIL() << "the ranks joined";
  } catch (const Failure& failure) {
    EXPECT_EQ(failure.status(), TW_MISMATCH);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "different versions of tilewire", failure.what());
  }
}

}  // namespace
}  // namespace tilewire
