#include "bootstrap/socket.hpp"

#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <string>

#include "base/error.hpp"

namespace tilewire {
namespace {

constexpr int kFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

// Anyone can list abstract names, so this one does not give the job's away.
std::string name_of(const Digest& job) {
  return fmt::format("tilewire/{}/{:02x}", geteuid(),
                     fmt::join(digest(std::as_bytes(std::span(job))), ""));
}

// Calls bind or connect with an abstract address.
int with_address(int (*call)(int, const sockaddr*, socklen_t), int fd, const std::string& name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const size_t length = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return call(fd, reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + length);
}

// One message with room for its descriptors.
struct Envelope {
  Envelope(const std::byte* bytes, size_t size) : part{const_cast<std::byte*>(bytes), size} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec part;
  msghdr header{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(Socket::kMaxDescriptors * sizeof(int))> control{};
};

}  // namespace

void send_datagram(const std::string& name, std::string_view text) {
  const Fd fd = std::move(
      Fd::adopt([](auto& fds) { fds[0] = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0); })[0]);
  if (!fd || with_address(connect, fd.get(), name) != 0) return;
  // The receiver's queue may hold as few as ten messages, and every rank may send at once.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  // A signal ends a timed send even under SA_RESTART.
  do {
    const int64_t left_us =
        (deadline - std::chrono::steady_clock::now()) / std::chrono::microseconds(1);
    const timeval left{.tv_sec = left_us / 1'000'000, .tv_usec = left_us % 1'000'000};
    if (left_us <= 0 || setsockopt(fd.get(), SOL_SOCKET, SO_SNDTIMEO, &left, sizeof left) != 0)
      return;
  } while (send(fd.get(), text.data(), text.size(), MSG_NOSIGNAL) < 0 && errno == EINTR);
}

Failure left_while_joining(int rank) {
  return {TW_PEER_LOST, fmt::format("rank {} left while the ranks were joining", rank), rank};
}

Fd Socket::accept_any() const {
  Fd accepted = std::move(
      Fd::adopt([this](auto& fds) { fds[0] = accept4(fd(), nullptr, nullptr, kFlags); })[0]);
  // Any other error is that of one caller, who has gone.
  if (!accepted && (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM)) {
    fail_errno("accept another rank");
  }
  return accepted;
}

void Strangers::accept(Socket& listener, size_t expected) {
  constexpr size_t kMostStrays = 64;
  if (auto socket = listener.accept()) push_back(std::move(socket));
  if (size() > expected + kMostStrays) erase(begin());
}

Fd UnixSocket::create() {
  return Fd::open("create a socket", [] { return socket(AF_UNIX, SOCK_SEQPACKET | kFlags, 0); });
}

void UnixSocket::listen() {
  if (with_address(bind, fd(), name_of(job_)) == 0 && ::listen(fd(), SOMAXCONN) == 0) return;
  if (errno != EADDRINUSE) fail_errno("listen for the other ranks");
  reject(
      "another rank 0 is waiting under this job's name; ranks must differ, and so must the names "
      "of jobs that run at once");
}

std::unique_ptr<Socket> UnixSocket::accept() {
  auto socket = std::make_unique<UnixSocket>(job_, accept_any());
  return socket->fd() >= 0 && socket->peer_is_this_user() ? std::move(socket) : nullptr;
}

bool UnixSocket::connect() {
  if (with_address(::connect, fd(), name_of(job_)) != 0) {
    if (errno != ECONNREFUSED && errno != EAGAIN) fail_errno("connect to rank 0");
    return false;
  }
  if (!peer_is_this_user()) fail(TW_SYSTEM_ERROR, "another user's process holds this job's name");
  return true;
}

bool UnixSocket::peer_is_this_user() const {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return getsockopt(fd(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
}

Socket::Result UnixSocket::send(std::span<const std::byte> message,
                                std::span<const Fd> descriptors) {
  Envelope envelope(message.data(), message.size());
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(descriptors.size() * sizeof(int));
  std::ranges::transform(descriptors, reinterpret_cast<int*>(CMSG_DATA(rights)), &Fd::get);
  envelope.header.msg_controllen =
      descriptors.empty() ? 0 : CMSG_SPACE(descriptors.size() * sizeof(int));
  if (sendmsg(fd(), &envelope.header, MSG_NOSIGNAL) >= 0) return Result::kDone;
  // ETOOMANYREFS: too many descriptors are in flight, until their receivers catch up.
  if (errno == EAGAIN || errno == ETOOMANYREFS) return Result::kAgain;
  if (errno != EPIPE && errno != ECONNRESET) fail_errno("send to another rank");
  return Result::kClosed;
}

Socket::Result UnixSocket::receive(std::span<std::byte> message, std::vector<Fd>& descriptors) {
  std::ranges::fill(message, std::byte{});
  Envelope envelope(message.data(), message.size());
  ssize_t length = 0;
  auto received = Fd::adopt([&](Fd::Raw& fds) {
    length = recvmsg(fd(), &envelope.header, MSG_CMSG_CLOEXEC);
    // A peer that closes with unread input causes one such error, ahead of its last messages.
    if (length < 0 && errno == ECONNRESET)
      length = recvmsg(fd(), &envelope.header, MSG_CMSG_CLOEXEC);
    const cmsghdr* rights = length < 0 ? nullptr : CMSG_FIRSTHDR(&envelope.header);
    if (rights != nullptr)
      std::memcpy(fds.data(), CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
  });
  if (length < 0 && errno == EAGAIN) return Result::kAgain;
  if (length <= 0) return Result::kClosed;
  for (Fd& descriptor : received) {
    if (descriptor) descriptors.push_back(std::move(descriptor));
  }
  return Result::kDone;
}

}  // namespace tilewire
