// Which ranks share memory, and who stands in for a rank on each other host.
#pragma once

#include "tilewire/kernels/core.hpp"

namespace tilewire::kernels {

// A rank's *position* is its place when all are sorted by host, and then by rank. Hosts are
// numbered in the order of their lowest ranks.
struct Hosts {
  uint32_t count;
  const TW_GLOBAL uint32_t* host_of;      // [ranks]
  const TW_GLOBAL uint32_t* position_of;  // [ranks]
  const TW_GLOBAL uint32_t* rank_at;      // [ranks], by position
  const TW_GLOBAL uint32_t* first;        // [count + 1]: each host's first position

  [[nodiscard]] TW_FN uint32_t ranks() const { return first[count]; }
  [[nodiscard]] TW_FN Range positions(uint32_t host) const {
    return {first[host], first[host + 1]};
  }
  [[nodiscard]] TW_FN uint32_t members(uint32_t host) const {
    return first[host + 1] - first[host];
  }

  // The rank on `host` that receives `rank`'s tokens and merges their sums: the one whose position
  // is congruent to `rank`'s. On its own host, that is `rank` itself; elsewhere it is a *guest*.
  [[nodiscard]] TW_FN uint32_t agent(uint32_t rank, uint32_t host) const {
    const uint32_t size = members(host);
    return rank_at[first[host] + ((position_of[rank] + size - (first[host] % size)) % size)];
  }

  // The ranks that `agent` serves, itself included, are client(agent, 0) and so on.
  [[nodiscard]] TW_FN uint32_t clients(uint32_t agent) const {
    const uint32_t size = members(host_of[agent]);
    return (ranks() - (position_of[agent] % size) + size - 1) / size;
  }
  [[nodiscard]] TW_FN uint32_t client(uint32_t agent, uint32_t index) const {
    const uint32_t size = members(host_of[agent]);
    return rank_at[(position_of[agent] % size) + (index * size)];
  }
  // The index that `rank` has among the clients of its agent on `host`.
  [[nodiscard]] TW_FN uint32_t client_index(uint32_t rank, uint32_t host) const {
    return position_of[rank] / members(host);
  }
};

}  // namespace tilewire::kernels
