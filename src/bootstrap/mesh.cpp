#include "bootstrap/mesh.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.hpp"
#include "bootstrap/tcp.hpp"

namespace tilewire {
namespace {

struct Hello {
  uint32_t rank = 0;
  uint32_t bytes = 0;
  std::array<std::byte, TcpSocket::kMostBytes - 8> card{};
};

// A rank calls those below it, and is called by those above.
class Weaver {
 public:
  Weaver(int rank, std::span<const std::optional<Address>> listeners, Fd listener,
         const Digest& secret, std::span<const std::byte> card)
      : listener_({}, secret, std::move(listener)),
        far_(listeners),
        mesh_{std::vector<std::unique_ptr<Socket>>(listeners.size()),
              std::vector<std::vector<std::byte>>(listeners.size())},
        greeted_(listeners.size()) {
    if (card.size() > own_.card.size()) {
      fail(TW_UNSUPPORTED, "UCX's address has {} bytes; name fewer devices in UCX_NET_DEVICES",
           card.size());
    }
    own_.rank = rank;
    own_.bytes = card.size();
    std::ranges::copy(card, own_.card.begin());
    for (int peer = 0; peer < rank; ++peer) {
      if (const auto& address = far_[peer]) {
        mesh_.sockets[peer] = std::make_unique<TcpSocket>(*address, secret);
      }
    }
  }

  Mesh weave(const Patience& patience) {
    int64_t asked_ns = now_ns();
    for (const int64_t deadline_ns = asked_ns + patience.timeout_ns;;) {
      std::vector<pollfd> watched = advance();
      const std::vector<int> missing = this->missing();
      if (missing.empty()) return std::move(mesh_);
      if (now_ns() >= deadline_ns) {
        const auto& first = mesh_.sockets[missing[0]];
        fail(TW_TIMEOUT, "timed out ({:g} s) connecting to {}{}; see TILEWIRE_INTERFACE",
             patience.seconds(), name_ranks(missing), first ? first->trouble() : "");
      }
      const int ready = poll(watched.data(), watched.size(), kLongestSleepNs / kNsPerMs);
      if (ready > 0 && now_ns() - asked_ns < kLongestSleepNs) continue;
      asked_ns = now_ns();
      if (patience.interrupted()) fail(TW_INTERRUPTED, "interrupted");
    }
  }

 private:
  [[nodiscard]] bool awaits(size_t peer) const {
    return peer < far_.size() && far_[peer] && mesh_.cards[peer].empty();
  }

  [[nodiscard]] std::vector<int> missing() const {
    std::vector<int> ranks;
    for (int peer = 0; std::cmp_less(peer, far_.size()); ++peer) {
      if (awaits(peer)) ranks.push_back(peer);
    }
    return ranks;
  }

  // Returns what to wait for.
  std::vector<pollfd> advance() {
    std::vector<pollfd> watched{{listener_.fd(), POLLIN, 0}};
    strangers_.accept(listener_, far_.size());
    for (auto& stranger : strangers_) {
      answer(stranger);
      if (stranger) watched.push_back({stranger->fd(), POLLIN, 0});
    }
    std::erase(strangers_, nullptr);
    for (uint32_t peer = 0; peer < own_.rank; ++peer) {
      if (awaits(peer)) call(peer);
      if (awaits(peer)) watched.push_back(mesh_.sockets[peer]->awaited());
    }
    return watched;
  }

  void call(uint32_t peer) {
    Socket& socket = *mesh_.sockets[peer];
    if (!greeted_[peer]) {
      if (!socket.connect()) return;
      greeted_[peer] = true;
      greet(socket, peer);
    }
    const Socket::Result result = hear(socket);
    if (result == Socket::Result::kClosed) throw left_while_joining(static_cast<int>(peer));
    if (result == Socket::Result::kDone) file(peer);
  }

  void answer(std::unique_ptr<Socket>& stranger) {
    const Socket::Result result = hear(*stranger);
    if (result == Socket::Result::kAgain) return;
    std::unique_ptr<Socket> socket = std::move(stranger);
    if (result == Socket::Result::kClosed || heard_.rank < own_.rank || !awaits(heard_.rank))
      return;
    greet(*socket, heard_.rank);
    mesh_.sockets[heard_.rank] = std::move(socket);
    file(heard_.rank);
  }

  // A new socket has room for it.
  void greet(Socket& socket, uint32_t peer) const {
    const auto bytes = std::as_bytes(std::span(&own_, 1)).first(offsetof(Hello, card) + own_.bytes);
    if (socket.send(bytes, {}) != Socket::Result::kDone) {
      throw left_while_joining(static_cast<int>(peer));
    }
  }

  Socket::Result hear(Socket& socket) {
    std::vector<Fd> none;
    return socket.receive(std::as_writable_bytes(std::span(&heard_, 1)), none);
  }

  void file(uint32_t peer) {
    TcpSocket::keep_alive(*mesh_.sockets[peer]);
    mesh_.cards[peer].assign_range(
        std::span(heard_.card).first(std::min<size_t>(heard_.bytes, heard_.card.size())));
  }

  TcpSocket listener_;
  std::span<const std::optional<Address>> far_;
  Mesh mesh_;
  std::vector<bool> greeted_;
  Strangers strangers_;
  Hello own_;
  Hello heard_;
};

}  // namespace

Mesh Mesh::connect(int rank, std::span<const std::optional<Address>> listeners, Fd listener,
                   const Digest& secret, std::span<const std::byte> card,
                   const Patience& patience) {
  return std::make_unique<Weaver>(rank, listeners, std::move(listener), secret, card)
      ->weave(patience);
}

}  // namespace tilewire
