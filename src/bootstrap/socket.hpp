// Sockets that carry whole messages between the ranks of a job. No call on one blocks.
#pragma once

#include <poll.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.hpp"
#include "base/fork.hpp"
#include "base/hash.hpp"

namespace tilewire {

// Sends `text` to the abstract socket `name`, if it can. Waits up to a second for room.
void send_datagram(const std::string& name, std::string_view text);

Failure left_while_joining(int rank);

// Each kind is made with the place where it will listen or connect.
class Socket {
 public:
  static constexpr size_t kMaxDescriptors = Fd::kMostAtOnce;

  enum class Result : uint8_t { kDone, kAgain, kClosed };

  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  virtual ~Socket() = default;

  virtual void listen() = 0;
  // Null if nobody is waiting, or if the caller is known to be a stranger.
  [[nodiscard]] virtual std::unique_ptr<Socket> accept() = 0;

  // Goes on from where it was. False until the listener has taken this caller.
  [[nodiscard]] virtual bool connect() = 0;
  // What to wait for before the next try, if anything.
  [[nodiscard]] virtual pollfd awaited() const { return {-1, 0, 0}; }
  // To append to a timeout's message: where it has tried, and what came of that.
  [[nodiscard]] virtual std::string trouble() const { return {}; }

  // After kAgain, the next call must bring the same message.
  [[nodiscard]] virtual Result send(std::span<const std::byte> message,
                                    std::span<const Fd> descriptors) = 0;
  // A message is cut or zero-filled to the size of `message`. Descriptors past this process's limit
  // are dropped.
  [[nodiscard]] virtual Result receive(std::span<std::byte> message,
                                       std::vector<Fd>& descriptors) = 0;

  [[nodiscard]] int fd() const { return fd_.get(); }

 protected:
  explicit Socket(Fd fd) : fd_(std::move(fd)) {}

  void replace(Fd fd) { fd_ = std::move(fd); }
  // Empty if nobody is waiting.
  [[nodiscard]] Fd accept_any() const;

 private:
  Fd fd_;
};

// Those that a listener has accepted and that have not said who they are. So that a flood of them
// cannot use up the descriptors, the oldest make way.
class Strangers : public std::vector<std::unique_ptr<Socket>> {
 public:
  void accept(Socket& listener, size_t expected);
};

// An abstract Unix socket, between one user's processes. It has no file, so nothing is left behind.
class UnixSocket final : public Socket {
 public:
  static Fd create();
  explicit UnixSocket(const Digest& job, Fd fd = create()) : Socket(std::move(fd)), job_(job) {}

  void listen() override;
  std::unique_ptr<Socket> accept() override;
  bool connect() override;
  Result send(std::span<const std::byte> message, std::span<const Fd> descriptors) override;
  Result receive(std::span<std::byte> message, std::vector<Fd>& descriptors) override;

 private:
  [[nodiscard]] bool peer_is_this_user() const;

  Digest job_;
};

}  // namespace tilewire
