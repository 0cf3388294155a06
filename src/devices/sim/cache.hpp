// A core's write-back cache, at its least helpful: nothing leaves it unless it is told to, and a
// line that is invalidated is fetched again at once.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "devices/sim/memory.hpp"
#include "devices/sim/place.hpp"

namespace tilewire::sim {

// Methods throw a Failure whose message lacks only its subject.
class Cache {
 public:
  // The arenas and the snapshot's pages are fetched in whole lines. Other memory is fetched byte by
  // byte, because what lies beside those bytes is the host's.
  Cache(Memory& memory, const Snapshot& snapshot) : memory_(memory), snapshot_(snapshot) {}

  void load(char* value, Bytes bytes, Place place);
  void store(Bytes bytes, const char* value, Place place);
  // Returns whether any line was dirty.
  bool write_back(Bytes bytes, Place place);
  void invalidate(Bytes bytes);

  // Where any of these bytes was stored, if it has not been written back.
  [[nodiscard]] std::optional<Place> dirty(Bytes bytes) const;

  // Notes that the core has signalled ahead of all that is dirty now.
  void overtake();
  // Each run of such bytes, and where it was stored.
  [[nodiscard]] std::vector<std::pair<Bytes, Place>> overtaken() const;

 private:
  using Mask = uint64_t;  // a bit for each byte of a line

  struct Line {
    std::array<char, kernels::kLineBytes> data{};
    Mask valid = 0;
    Mask dirty = 0;
    Mask overtaken = 0;
    Place stored{};
  };

  template <class Action>
  static void for_each_line(Bytes bytes, Action action);
  static Mask mask_of(uintptr_t line, Bytes bytes);
  static void fill(Line& line, Mask bytes, const char* source);
  static bool outdated(const Line& line, Mask bytes, uintptr_t address);
  Line& fetch(uintptr_t address, Mask needed);

  Memory& memory_;
  const Snapshot& snapshot_;
  std::map<uintptr_t, Line> lines_;
  std::set<uintptr_t> dirty_lines_;
};

}  // namespace tilewire::sim
