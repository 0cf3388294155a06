// What the ranks of a simulation share. It starts as zeroed memory. Fields that are not atomic
// belong to whoever has the turn.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "base/bell.hpp"
#include "base/text.hpp"

namespace tilewire::sim {

// Bytes, named so that other processes understand.
struct Extent {
  uint64_t space;  // a communicator's arenas, or one rank's private memory
  uint64_t begin;
  uint64_t end;

  [[nodiscard]] bool overlaps(const Extent& other) const {
    return space == other.space && begin < other.end && other.begin < end;
  }
};

// An access that was not complete when its core signalled. It stands until the core has completed
// it and done something more, which others could have waited for.
struct Debt {
  Extent extent;
  uint64_t debtor;
  bool only_reads;
  FixedText<160> story;
};

enum class Presence : uint8_t {
  kOutside,  // in the program's own code
  kInside,   // in a wait of the library's
  kParked,   // inside, until its group is
  kLeft,
};

struct Seat {
  static constexpr size_t kMostDebts = 64;  // Further ones go unchecked.

  static constexpr size_t kWaitsBytes = 500;

  std::atomic<Presence> presence;
  Bell bell;

  // As of `idle_at`, the epoch at which all of the rank's actors were last found blocked:
  uint64_t idle_at;
  int64_t alarm_ns;
  bool watches_host;
  FixedText<kWaitsBytes> waits;

  // While it is parked:
  uint64_t group;
  uint32_t group_size;
  int64_t parked_ns;

  uint32_t debt_count;
  std::array<Debt, kMostDebts> debts;
};

struct Stage {
  static constexpr size_t kDeadlockBytes = 3000;

  static size_t bytes(size_t ranks) { return sizeof(Stage) + (ranks * sizeof(Seat)); }
  [[nodiscard]] Seat* seats() { return reinterpret_cast<Seat*>(this + 1); }

  std::atomic<uint32_t> present;  // the ranks that are not outside
  std::atomic<uint32_t> turn;     // its holder + 1, or 0 while any rank is outside
  std::atomic<uint64_t> epoch;    // grows whenever a blocked actor might go on
  std::atomic<uint32_t> left;
  std::atomic<bool> dropped;  // A rank that has left had met the guard to drop.
  std::atomic<int64_t> clock_ns;
  // Nonzero once turns have been given up: the real time at which the clock would have read 0.
  std::atomic<int64_t> free_origin_ns;

  bool dealing;  // The turn is only for choosing who goes first.
  // While nothing can move, the clock jumps.
  int64_t still_since_ns;
  uint64_t still_epoch;  // after the last jump
  int64_t deadlock_ns;   // where it last jumped to in vain
  FixedText<kDeadlockBytes> deadlock;
};

}  // namespace tilewire::sim
