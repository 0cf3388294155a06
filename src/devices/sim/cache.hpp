// A core's write-back cache, at its least helpful: nothing leaves it unless it is told to, and a
// line that is invalidated is fetched again at once.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "devices/sim/bytes.hpp"
#include "devices/sim/memory.hpp"
#include "devices/sim/past.hpp"
#include "devices/sim/place.hpp"

namespace tilewire::sim {

// Methods throw a Failure whose message lacks only its subject.
class Cache {
 public:
  // The arenas and the past's pages are cached in whole lines. Other memory is cached byte by byte:
  // what lies beside those bytes is the host's, and where its lines begin differs from run to run.
  Cache(Memory& memory, Past& past) : memory_(memory), past_(past) {}

  void load(char* value, Bytes bytes, Place place);
  void store(Bytes bytes, const char* value, Place place);
  // Returns whether anything was dirty.
  bool write_back(Bytes bytes, Place place);
  void invalidate(Bytes bytes);

  // An invalidate counts for sure only if the core has learnt something since the line was fetched.
  // Otherwise it might as well have come before the write, and a wait that ends after it undoes it.
  void learn();
  void end_wait();

  // Where any of these bytes was stored, if it has not been written back.
  [[nodiscard]] std::optional<Place> dirty(Bytes bytes) const;

  // Notes that the core has signalled ahead of all that is dirty now.
  void overtake();
  // The runs of such bytes in the first `most` lines, and where each was stored.
  [[nodiscard]] std::vector<std::pair<Bytes, Place>> overtaken(size_t most) const;

 private:
  struct Line {
    LineData data{};
    bool whole = false;
    Mask valid = 0;
    Mask dirty = 0;
    Mask overtaken = 0;
    uint64_t lessons = 0;  // as of its last invalidate
    Place stored{};
  };

  static bool outdated(const Line& line, Mask bytes, uintptr_t address);
  Line& fetch(uintptr_t address, Mask needed);

  Memory& memory_;
  Past& past_;
  std::map<uintptr_t, Line> lines_;
  std::set<uintptr_t> dirty_lines_;
  std::set<uintptr_t> stored_lines_;  // since the last signal
  std::set<uintptr_t> overtaken_lines_;
  uint64_t lessons_ = 0;
  std::map<uintptr_t, Line> before_invalidate_;  // where that is not yet sure
};

}  // namespace tilewire::sim
