// The lifelines to ranks on other hosts: TCP connections that carry only a farewell.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "bootstrap/socket.hpp"
#include "comm/link.hpp"

namespace tilewire {

class FarPeers {
 public:
  // `sockets` are by rank, and null for those that `link` maps. There may be none.
  FarPeers(const Link& link, std::vector<std::unique_ptr<Socket>> sockets)
      : link_(link), sockets_(std::move(sockets)) {}

  [[nodiscard]] int fd(uint32_t peer) const { return sockets_[peer]->fd(); }

  // Gives each peer this rank's state word and what it has finished, and halts the network.
  void bid_farewell(uint64_t state) const;

  // For when a peer's socket is readable. If it has departed, this drops it, and sets the control
  // words that a peer on this host would have set itself.
  [[nodiscard]] bool hear(uint32_t peer) const;

 private:
  Link link_;
  std::vector<std::unique_ptr<Socket>> sockets_;
};

}  // namespace tilewire
