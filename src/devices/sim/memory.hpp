// A communicator's memory, as its simulated cores see it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "devices/sim/stage.hpp"
#include "devices/sim/world.hpp"

namespace tilewire::sim {

struct Bytes {
  Bytes(const void* data, size_t size)
      : begin(reinterpret_cast<uintptr_t>(data)), end(begin + size) {}

  [[nodiscard]] size_t size() const { return end - begin; }
  [[nodiscard]] bool overlaps(Bytes other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
  [[nodiscard]] bool contains(Bytes other) const {
    return begin <= other.begin && other.end <= end;
  }

  uintptr_t begin;
  uintptr_t end;
};

inline char* pointer(uintptr_t address) {
  return reinterpret_cast<char*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline constexpr size_t kPageBytes = 4096;
using Page = std::array<char, kPageBytes>;

// Pages, by address, as they were when a launch began. A cache may fetch a line at any time, so a
// core that has not invalidated a line is shown it from here.
using Snapshot = std::map<uintptr_t, Page>;

// All calls need the World's Lock.
class Memory {
 public:
  // `space` is equal on all ranks of the communicator, and differs from any other's.
  Memory(World& world, Bytes arenas, uint64_t space)
      : world_(world), arenas_(arenas), space_(space) {}

  [[nodiscard]] bool in_arenas(uintptr_t address) const {
    return arenas_.contains({pointer(address), 1});
  }

  // Makes these bytes of the arenas part of later snapshots, as far as there is room.
  void expect_loads(Bytes bytes);
  [[nodiscard]] Snapshot snapshot() const;

  // Replaces all of `debtor`'s debts.
  void owe(uint64_t debtor, std::span<const std::pair<Bytes, std::string>> debts);
  // The story of another core's debt among these bytes.
  [[nodiscard]] std::optional<std::string> debt_in(Bytes bytes, uint64_t reader) const;
  // A name for one more core.
  uint64_t new_debtor() { return (space_ + ++debtors_) ^ (uint64_t{world_.rank()} << 40); }

 private:
  [[nodiscard]] Extent extent_of(Bytes bytes) const;

  World& world_;
  Bytes arenas_;
  uint64_t space_;
  std::deque<uintptr_t> expected_pages_;
  uint64_t debtors_ = 0;
};

}  // namespace tilewire::sim
