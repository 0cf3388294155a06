// The ranks of one host meet at rank 0's socket, to swap what they need before they share memory.
#pragma once

#include <poll.h>

#include <array>
#include <cstddef>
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
  std::array<std::byte, 1280> body{};
  std::vector<Fd> descriptors;  // at most Socket::kMaxDescriptors
};

class Meeting {
 public:
  // The descriptors that a rank needs to tell the others that it has run out of descriptors.
  struct Seat {
    Socket socket = Socket::create();
    Socket spare = Socket::create();  // Rank 0 closes it to accept one rank at a time.
  };

  // Messages call rank r `names[r]`, if there are any.
  Meeting(const Invitation& invitation, const Patience& patience, Seat seat,
          std::vector<int> names = {});

  // Collective: every rank's letter, by rank. If any rank brings a `refusal`, all fail with it.
  // The first call waits for the ranks to arrive.
  std::vector<Letter> all_gather(Letter own, const std::optional<Failure>& refusal);

 private:
  struct Message;

  std::vector<Letter> lead(Letter own, const std::optional<Failure>& refusal);
  void collect(std::vector<Letter>& letters);
  void accept();
  void dismiss(std::vector<Socket>& sockets) const;
  void admit(Socket& stranger, std::vector<Letter>& letters);
  void hear(int rank, std::vector<Letter>& letters);
  void file(const Message& message, std::vector<Fd> descriptors, std::vector<Letter>& letters);
  void note(const Failure& failure);
  [[nodiscard]] Failure timeout() const;

  std::vector<Letter> follow(const Letter& own, const std::optional<Failure>& refusal);
  void connect();
  Letter receive_letter();

  [[nodiscard]] int name(int rank) const { return names_.empty() ? rank : names_[rank]; }
  [[nodiscard]] Message message_of(int rank, const Letter& letter) const;
  [[nodiscard]] Message message_of(const Failure& failure) const;
  void send(const Socket& socket, const Message& message, std::span<const Fd> descriptors);
  // Waits briefly for any of `watched`. False once the deadline has passed.
  bool wait(std::span<pollfd> watched, int64_t longest_ns = kLongestSleepNs);

  Invitation invitation_;
  Patience patience_;
  std::vector<int> names_;
  int64_t deadline_ns_ = 0;
  bool met_ = false;
  Socket socket_;  // to rank 0; on rank 0, the listener until all have arrived

  // On rank 0:
  Socket spare_;
  std::vector<Socket> members_;    // by rank
  std::vector<Socket> strangers_;  // connected, but with no place
  std::vector<bool> heard_;        // by rank, in this all-gather
  std::optional<Failure> failure_;
};

}  // namespace tilewire
