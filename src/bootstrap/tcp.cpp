#include "bootstrap/tcp.hpp"

#include <fmt/format.h>
#include <netinet/tcp.h>
#include <sodium.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "base/error.hpp"

namespace tilewire {
namespace {

constexpr uint64_t kCallerMagic = 0x3f'65'72'69'77'6c'69'74;
constexpr uint64_t kListenerMagic = 0x21'65'72'69'77'6c'69'74;

// A frame is a length and that many sealed bytes. An empty one turns the caller away.
using Length = uint32_t;

void set_option(int fd, int level, int name, int value) {
  if (setsockopt(fd, level, name, &value, sizeof(value)) != 0) fail_errno("set up a socket");
}

// An accepted socket inherits the options.
Fd create(const Address& address) {
  Fd fd = Fd::open("create a socket", [&] {
    return socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  });
  set_option(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  set_option(fd.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  return fd;
}

std::array<unsigned char, crypto_secretbox_NONCEBYTES> nonce_of(uint64_t count) {
  std::array<unsigned char, crypto_secretbox_NONCEBYTES> nonce{};
  std::memcpy(nonce.data(), &count, sizeof(count));
  return nonce;
}

}  // namespace

Fd TcpSocket::open_port(const Address& address) {
  Fd fd = create(address);
  if (bind(fd.get(), address.get(), address.length()) == 0 && ::listen(fd.get(), SOMAXCONN) == 0) {
    return fd;
  }
  if (errno == EADDRINUSE) {
    reject("cannot listen on {}: another program, job or rank 0 does; change TILEWIRE_ROOT's port",
           address.text());
  }
  if (errno == EADDRNOTAVAIL) {
    reject("cannot listen on {}, which is not this host's; TILEWIRE_ROOT must name rank 0's host",
           address.text());
  }
  fail_errno("listen for the other hosts");
}

void TcpSocket::keep_alive(const Socket& socket) {
  set_option(socket.fd(), SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket.fd(), IPPROTO_TCP, TCP_KEEPIDLE, 4);
  set_option(socket.fd(), IPPROTO_TCP, TCP_KEEPINTVL, 1);
  // Unlike a count of probes, this also holds while sent bytes await their acknowledgement.
  set_option(socket.fd(), IPPROTO_TCP, TCP_USER_TIMEOUT, 10'000);
}

void TcpSocket::listen() {
  if (fd() < 0) replace(open_port(address_));
}

std::unique_ptr<Socket> TcpSocket::accept() {
  Fd accepted = accept_any();
  if (!accepted) return nullptr;
  auto socket = std::make_unique<TcpSocket>(address_, secret_, std::move(accepted));
  socket->phase_ = Phase::kGreeting;
  socket->nonce_ = random_digest();
  return socket;
}

bool TcpSocket::connect() {
  const Result result = shake_hands();
  if (phase_ == Phase::kRefused) {
    fail(TW_MISMATCH,
         "the job at {} turned this rank away: its TILEWIRE_TOKEN or unique id is not this rank's",
         address_.text());
  }
  if (result == Result::kClosed) {
    replace({});
    phase_ = Phase::kDialling;
    unsent_.clear();
    unread_.clear();
  }
  return result == Result::kDone;
}

pollfd TcpSocket::awaited() const {
  return {fd(), static_cast<short>(phase_ == Phase::kDialling ? POLLOUT : POLLIN), 0};
}

std::string TcpSocket::trouble() const {
  return fmt::format(" at {} ({})", address_.text(),
                     error_ != 0 ? std::generic_category().message(error_) : "no answer");
}

Socket::Result TcpSocket::dial() {
  if (fd() < 0) replace(create(address_));
  caller_ = true;
  if (::connect(fd(), address_.get(), address_.length()) != 0 && errno != EISCONN) {
    if (errno == EINPROGRESS || errno == EALREADY) return Result::kAgain;
    error_ = errno;
    return Result::kClosed;
  }
  error_ = 0;
  phase_ = Phase::kGreeting;
  nonce_ = random_digest();
  return greet();
}

Socket::Result TcpSocket::shake_hands() {
  Result result = Result::kDone;
  if (phase_ == Phase::kDialling) result = dial();
  if (phase_ == Phase::kGreeting && result == Result::kDone) result = hear_greeting();
  if (phase_ == Phase::kProving && result == Result::kDone) result = hear_proof();
  return result;
}

// A new socket has room for all that a handshake writes.
Socket::Result TcpSocket::greet() {
  const Greeting own{caller_ ? kCallerMagic : kListenerMagic, nonce_};
  unsent_.resize(sizeof(own));
  std::memcpy(unsent_.data(), &own, sizeof(own));
  return write();
}

Socket::Result TcpSocket::hear_greeting() {
  if (const Result result = read(sizeof(Greeting)); result != Result::kDone) return result;
  Greeting theirs;
  std::memcpy(static_cast<void*>(&theirs), unread_.data(), sizeof(theirs));
  unread_.clear();
  if (theirs.magic != (caller_ ? kListenerMagic : kCallerMagic)) {
    error_ = EPROTO;
    return Result::kClosed;
  }
  const auto derive = [this](const Digest& from, const Digest& to, bool from_caller) {
    const std::array<Digest, 3> input{from, to, {static_cast<unsigned char>(from_caller)}};
    Seal seal;
    static_assert(sizeof(seal.key) == crypto_secretbox_KEYBYTES);
    crypto_generichash(seal.key.data(), seal.key.size(),
                       reinterpret_cast<const unsigned char*>(&input), sizeof(input),
                       secret_.data(), secret_.size());
    return seal;
  };
  sending_ = derive(nonce_, theirs.nonce, caller_);
  receiving_ = derive(theirs.nonce, nonce_, !caller_);
  phase_ = Phase::kProving;
  return caller_ ? send_sealed({}) : greet();
}

Socket::Result TcpSocket::hear_proof() {
  Bytes proof;
  const Result result = read_sealed(0, proof);
  if (result == Result::kDone) {
    phase_ = Phase::kOpen;
    return caller_ ? result : send_sealed({});
  }
  const Bytes refusal(sizeof(Length), 0);
  if (result == Result::kClosed && caller_ && unread_ == refusal) phase_ = Phase::kRefused;
  if (result == Result::kClosed && !caller_) {
    unsent_ = refusal;
    write();
  }
  return result;
}

Socket::Result TcpSocket::send(std::span<const std::byte> message,
                               std::span<const Fd> /*descriptors*/) {
  if (phase_ != Phase::kOpen) return Result::kClosed;
  return unsent_.empty() ? send_sealed(message) : write();
}

Socket::Result TcpSocket::receive(std::span<std::byte> message, std::vector<Fd>& /*descriptors*/) {
  Result result = shake_hands();
  Bytes whole;
  if (result == Result::kDone) result = read_sealed(kMostBytes, whole);
  if (result != Result::kDone) return result;
  whole.resize(message.size());
  std::ranges::copy(std::as_bytes(std::span(whole)), message.begin());
  return result;
}

Socket::Result TcpSocket::send_sealed(std::span<const std::byte> message) {
  const Length length = message.size() + crypto_secretbox_MACBYTES;
  unsent_.resize(sizeof(length) + length);
  std::memcpy(unsent_.data(), &length, sizeof(length));
  const unsigned char none = 0;
  crypto_secretbox_easy(
      unsent_.data() + sizeof(length),
      message.empty() ? &none : reinterpret_cast<const unsigned char*>(message.data()),
      message.size(), nonce_of(sending_.count++).data(), sending_.key.data());
  return write();
}

Socket::Result TcpSocket::write() {
  const ssize_t written = ::send(fd(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (written < 0) return errno == EAGAIN ? Result::kAgain : Result::kClosed;
  unsent_.erase(unsent_.begin(), unsent_.begin() + written);
  return unsent_.empty() ? Result::kDone : Result::kAgain;
}

// Takes no more than is asked for, so that poll still tells of the rest.
Socket::Result TcpSocket::read(size_t bytes) {
  while (unread_.size() < bytes) {
    const size_t had = unread_.size();
    unread_.resize(bytes);
    const ssize_t got = recv(fd(), unread_.data() + had, bytes - had, 0);
    unread_.resize(had + std::max<ssize_t>(got, 0));
    if (got <= 0) return got < 0 && errno == EAGAIN ? Result::kAgain : Result::kClosed;
  }
  return Result::kDone;
}

Socket::Result TcpSocket::read_sealed(size_t most_bytes, Bytes& message) {
  Length length = 0;
  if (const Result result = read(sizeof(length)); result != Result::kDone) return result;
  std::memcpy(&length, unread_.data(), sizeof(length));
  if (length < crypto_secretbox_MACBYTES || length > most_bytes + crypto_secretbox_MACBYTES) {
    return Result::kClosed;
  }
  if (const Result result = read(sizeof(length) + length); result != Result::kDone) return result;
  message.resize(length);
  if (crypto_secretbox_open_easy(message.data(), unread_.data() + sizeof(length), length,
                                 nonce_of(receiving_.count++).data(), receiving_.key.data()) != 0) {
    return Result::kClosed;
  }
  message.resize(length - crypto_secretbox_MACBYTES);
  unread_.clear();
  return Result::kDone;
}

}  // namespace tilewire
