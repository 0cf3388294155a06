// Abstract Unix sockets that carry whole messages and descriptors between one user's processes.
// They have no file, so nothing is left behind. No call on a Socket blocks.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/fork.hpp"
#include "base/hash.hpp"

namespace tilewire {

// Sends `text` to the abstract socket `name`, if it can. Waits up to a second for room.
void send_datagram(const std::string& name, std::string_view text);

class Socket {
 public:
  static constexpr size_t kMaxDescriptors = Fd::kMostAtOnce;

  enum class Result : uint8_t { kDone, kAgain, kClosed };

  // Unconnected.
  static Socket create();

  // False if another socket has the name.
  [[nodiscard]] bool listen(const Digest& job) const;
  // Empty if nobody is waiting, or if the caller is another user.
  [[nodiscard]] Socket accept() const;
  // False if nobody is listening yet.
  [[nodiscard]] bool connect(const Digest& job) const;

  [[nodiscard]] Result send(std::span<const std::byte> message,
                            std::span<const Fd> descriptors) const;
  // A message is cut or zero-filled to the size of `message`. Descriptors past this process's limit
  // are dropped.
  [[nodiscard]] Result receive(std::span<std::byte> message, std::vector<Fd>& descriptors) const;

  [[nodiscard]] int fd() const { return fd_.get(); }
  explicit operator bool() const { return static_cast<bool>(fd_); }

 private:
  [[nodiscard]] bool peer_is_this_user() const;

  Fd fd_;
};

}  // namespace tilewire
