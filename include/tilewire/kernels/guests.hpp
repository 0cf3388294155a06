// An agent's copies of its guests' routes and weights, which its whole host reads in a combine.
#pragma once

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/hosts.hpp"
#include "tilewire/kernels/routes.hpp"

namespace tilewire::kernels {

// What every rank remembers of each rank's part in a dispatch.
struct Party {
  uint64_t tables;  // Where, in its arena, its guests' tables lie one after another.
  uint32_t tokens;
  uint32_t has_weights;
};

// Offsets in one guest's table, which starts with its routes.
struct GuestTable {
  TW_FN GuestTable(uint32_t tokens, uint32_t top_k) {
    Packer table;
    table.place<Route>(size_t{tokens} * top_k);
    weights = table.place<float>(size_t{tokens} * top_k);
    late_weights = table.place<float>(size_t{tokens} * top_k);
    bytes = table.bytes();
  }

  size_t weights;
  size_t late_weights;  // those given to combine
  size_t bytes;
};

// The bytes of the tables of `agent`'s guests: of all, or of those before `owner`.
template <class TokensOf>
TW_FN size_t table_bytes(const Hosts& hosts, uint32_t top_k, uint32_t agent, TokensOf tokens_of,
                         uint32_t owner = kNoRank) {
  size_t bytes = 0;
  for (uint32_t index = 0; index < hosts.clients(agent); ++index) {
    const uint32_t client = hosts.client(agent, index);
    if (client == owner) break;
    if (client != agent) bytes += GuestTable(tokens_of(client), top_k).bytes;
  }
  return bytes;
}

// Where `owner`'s table lies in the arena of its `agent`.
template <class PartyOf>
TW_FN size_t table_of(const Hosts& hosts, uint32_t top_k, uint32_t agent, PartyOf party_of,
                      uint32_t owner) {
  const auto tokens_of = [&](uint32_t rank) { return party_of(rank).tokens; };
  return party_of(agent).tables + table_bytes(hosts, top_k, agent, tokens_of, owner);
}

}  // namespace tilewire::kernels
