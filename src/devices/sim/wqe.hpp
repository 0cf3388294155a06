// Reads Ascend950's work queue entries, and writes its completions. It shares no code with the
// kernels' format, so that each checks the other.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "base/error.hpp"
#include "devices/sim/fields.hpp"

namespace tilewire::sim {

using Block = std::array<uint8_t, 64>;
using Eid = std::array<uint8_t, 16>;

// The numbers by which a rank's engine knows a peer. Each has all its fields' bits in use, and the
// path differs by queue pair, so that a table read at the wrong index shows.
struct Port {
  uint32_t rank;

  [[nodiscard]] Eid eid() const {
    Eid eid{0xE1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};
    for (size_t i = 0; i < 4; ++i) eid.at(15 - i) = rank >> (8 * i);
    return eid;
  }
  [[nodiscard]] uint32_t tpn(uint32_t queue) const { return 0xFFFFFF - (rank << 10) - queue; }
  [[nodiscard]] uint32_t token_id() const { return ((0xFFFFF - rank) << 8) | 0x5A; }
};

struct Work {
  struct Notify {
    uint64_t address;
    uint64_t value;
  };

  [[nodiscard]] uint32_t blocks() const { return notify ? 2 : 1; }

  uint32_t peer = 0;
  uint64_t target = 0;
  uint64_t source = 0;
  uint64_t bytes = 0;
  std::optional<Notify> notify;
};

// The owner bit of both rings.
inline uint32_t owner_at(uint32_t counter, uint32_t depth) { return 1 - (counter / depth % 2); }

// `first` lies at the ring's counter `head`, and `second` after it. A fault is thrown as a Failure
// whose message lacks its subject, the entry.
inline Work decode_work(const Block& first, const Block& second, uint32_t head, uint32_t depth,
                        uint32_t queue, uint32_t ranks) {
  constexpr uint8_t kWrite = 3;
  constexpr uint8_t kWriteWithNotify = 5;
  constexpr uint64_t kLongest = uint64_t{1} << 28;
  const bool notifies = first[5] == kWriteWithNotify;
  std::array<uint8_t, 2 * sizeof(Block)> bytes{};
  std::ranges::copy(first, bytes.begin());
  if (notifies) std::ranges::copy(second, bytes.begin() + sizeof(Block));

  Fields fields(bytes);
  fields.expect("owner", owner_at(head, depth), 0, 1, 31);
  fields.expect("head", head % depth, 0, 16);
  fields.expect("flags", 0x22, 0, 8, 16);
  fields.expect("token enable", 1, 0, 1, 28);
  fields.expect("target type", 1, 0, 2, 29);
  fields.expect("opcode", notifies ? kWriteWithNotify : kWrite, 4, 8, 8);
  fields.expect("SGE count", 1, 8, 8, 24);

  Eid eid{};
  for (size_t i = 0; i < eid.size(); ++i) eid.at(15 - i) = fields.take(16 + i, 8);
  Port port{0};
  while (port.rank < ranks && port.eid() != eid) ++port.rank;
  if (port.rank == ranks) fail(TW_DEVICE_FAULT, "has an EID that is no rank's");
  fields.expect("tpn", port.tpn(queue), 8, 24);
  fields.expect("token id", port.token_id() >> 8, 12, 20);

  Work work;
  work.peer = port.rank;
  work.target = fields.take(40, 64);
  if (notifies) {
    fields.expect("notify token id", port.token_id() >> 8, 48, 20);
    work.notify = {fields.take(56, 64), fields.take(64, 64)};
  }
  const size_t sge = notifies ? 80 : 48;
  work.bytes = fields.take(sge, 32);
  work.source = fields.take(sge + 8, 64);
  fields.expect_no_more();
  if (work.bytes > kLongest) fail(TW_DEVICE_FAULT, "has length {}, over 256 MiB", work.bytes);
  if (work.bytes == 0 && !notifies) fail(TW_DEVICE_FAULT, "has length 0");
  return work;
}

// The completion at its ring's `counter`, of the work whose last block lies at `last`.
inline std::array<uint32_t, 16> encode_completion(uint32_t counter, uint32_t depth, uint32_t last,
                                                  uint32_t tpn, uint64_t bytes, uint8_t status) {
  return {(owner_at(counter, depth) << 2) | (uint32_t{status} << 24), last & 0xFFFF, 0, tpn,
          static_cast<uint32_t>(bytes)};
}

}  // namespace tilewire::sim
