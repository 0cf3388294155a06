// Connects a rank to each rank on another host.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/patience.hpp"
#include "bootstrap/address.hpp"
#include "bootstrap/socket.hpp"

namespace tilewire {

// Both are by rank, and empty for the ranks of this host.
struct Mesh {
  std::vector<std::unique_ptr<Socket>> sockets;
  std::vector<std::vector<std::byte>> cards;

  // Collective. `listeners` are by rank, for those on other hosts, and `listener` is this rank's.
  // The two ends of each connection swap their `card`s.
  static Mesh connect(int rank, std::span<const std::optional<Address>> listeners, Fd listener,
                      const Digest& secret, std::span<const std::byte> card,
                      const Patience& patience);
};

}  // namespace tilewire
