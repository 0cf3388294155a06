// Ranks meet at rank 0's socket, to swap what they need before they can reach each other.
#pragma once

#include <poll.h>

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/error.hpp"
#include "base/fork.hpp"
#include "base/patience.hpp"
#include "bootstrap/invitation.hpp"
#include "bootstrap/socket.hpp"

namespace tilewire {

struct Letter {
  std::array<std::byte, 1408> body{};
  std::vector<Fd> descriptors;  // at most Socket::kMaxDescriptors, and none over TCP
};

class Meeting {
 public:
  // The descriptors that a rank needs to tell the others that it has run out of descriptors.
  struct Seat {
    Fd socket = UnixSocket::create();
    Fd spare = UnixSocket::create();  // Rank 0 closes it to accept one rank at a time.
  };

  // Over TCP if the invitation has a root. Messages call rank r `names[r]`, if there are any.
  Meeting(const Invitation& invitation, const Patience& patience, Seat seat,
          std::vector<int> names = {});

  // Collective: every rank's letter, by rank. If any rank brings a `refusal`, all fail with it.
  // The first call waits for the ranks to arrive.
  std::vector<Letter> all_gather(Letter own, const std::optional<Failure>& refusal);

  // For a rank that waits for others by other means, between two all-gathers: throws what the next
  // would, if some rank has failed or left.
  void check();

  [[nodiscard]] bool is_wide() const { return invitation_.root.has_value(); }
  [[nodiscard]] int name(int rank) const { return names_.empty() ? rank : names_[rank]; }
  // This rank's end of its connection to rank 0, once a wide meeting has met.
  [[nodiscard]] Address address() const;

 private:
  struct Message;
  using Line = std::unique_ptr<Socket>;

  std::vector<Letter> lead(Letter own, const std::optional<Failure>& refusal);
  void collect(std::vector<Letter>& letters);
  void accept();
  void adjourn();
  void dismiss(std::vector<Line>& sockets) const;
  void admit(Line& stranger, std::vector<Letter>& letters);
  void hear(int rank, std::vector<Letter>& letters);
  void file(const Message& message, std::vector<Fd> descriptors, std::vector<Letter>& letters);
  void note(const Failure& failure);
  [[nodiscard]] Failure timeout() const;

  std::vector<Letter> follow(const Letter& own, const std::optional<Failure>& refusal);
  void connect();
  Letter receive_letter();

  [[nodiscard]] Message message_of(int rank, const Letter& letter) const;
  [[nodiscard]] Message message_of(const Failure& failure) const;
  void send(Socket& socket, const Message& message, std::span<const Fd> descriptors);
  // Waits briefly for any of `watched`. False once the deadline has passed.
  bool wait(std::span<pollfd> watched, int64_t longest_ns = kLongestSleepNs);

  Invitation invitation_;
  Patience patience_;
  std::vector<int> names_;
  int64_t deadline_ns_ = 0;
  int64_t asked_ns_ = 0;           // for an interrupt
  std::optional<Failure> ending_;  // what check() threw
  bool met_ = false;
  Line socket_;  // to rank 0; on rank 0, the listener until all have arrived

  // On rank 0:
  Fd spare_;
  std::vector<Line> members_;  // by rank
  Strangers strangers_;        // connected, but with no place
  std::vector<bool> heard_;    // by rank, in this all-gather
  std::optional<Failure> failure_;
};

}  // namespace tilewire
