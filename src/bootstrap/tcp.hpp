// A TCP connection between two holders of one secret. It carries no descriptors.
//
// The caller sends a nonce and the listener answers with its own. The secret and the two give a key
// for each direction. Then the caller proves that it has the secret, and only then the listener
// does, so a stranger gets nothing to test guesses against. Messages are encrypted, authenticated
// and numbered.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "bootstrap/address.hpp"
#include "bootstrap/socket.hpp"

namespace tilewire {

class TcpSocket final : public Socket {
 public:
  static constexpr size_t kMostBytes = size_t{16} << 10;  // of a message

  // A listening descriptor. Port 0 takes any.
  static Fd open_port(const Address& address);

  // Makes a connection fail when the peer's host has been silent for 10 s. The kernel answers for a
  // stopped process too, so long as it has room for what is sent.
  static void keep_alive(const Socket& socket);

  // `fd` is a listener from open_port, if there is one already.
  TcpSocket(const Address& address, const Digest& secret, Fd fd = {})
      : Socket(std::move(fd)), address_(address), secret_(secret) {}

  void listen() override;
  std::unique_ptr<Socket> accept() override;
  bool connect() override;
  [[nodiscard]] pollfd awaited() const override;
  [[nodiscard]] std::string trouble() const override;
  Result send(std::span<const std::byte> message, std::span<const Fd> descriptors) override;
  Result receive(std::span<std::byte> message, std::vector<Fd>& descriptors) override;

 private:
  enum class Phase : uint8_t { kDialling, kGreeting, kProving, kOpen, kRefused };
  using Bytes = std::vector<unsigned char>;

  struct Greeting {
    uint64_t magic = 0;
    Digest nonce{};
  };

  // One direction.
  struct Seal {
    std::array<unsigned char, 32> key{};
    uint64_t count = 0;
  };

  Result dial();
  Result shake_hands();
  Result greet();
  Result hear_greeting();
  Result hear_proof();

  Result send_sealed(std::span<const std::byte> message);
  Result write();
  Result read(size_t bytes);
  Result read_sealed(size_t most_bytes, Bytes& message);

  Address address_;
  Digest secret_;
  bool caller_ = false;
  Phase phase_ = Phase::kDialling;
  int error_ = 0;  // of the latest try to connect
  Digest nonce_{};
  Seal sending_;
  Seal receiving_;
  Bytes unsent_;
  Bytes unread_;  // the start of a greeting or a frame
};

}  // namespace tilewire
