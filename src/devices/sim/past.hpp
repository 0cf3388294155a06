// What memory held when a launch began. A cache may fetch a line at any time, so a core that has
// not invalidated one is shown it from here.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>

#include "devices/sim/bytes.hpp"

namespace tilewire::sim {

class Past {
 public:
  // Keeps whole pages, whoever may write them.
  void keep_pages(Bytes bytes);
  // Keeps what a core of this launch is about to overwrite, as far as there is room.
  void keep(Bytes bytes);

  [[nodiscard]] bool has_page(uintptr_t line) const { return pages_.contains(page_of(line)); }
  // Copies those of a line's `wanted` bytes that it has, and returns which.
  Mask recall(uintptr_t line, Mask wanted, LineData& target) const;

 private:
  struct Line {
    LineData data;
    Mask kept;
  };

  std::map<uintptr_t, Page> pages_;
  std::map<uintptr_t, Line> lines_;
};

}  // namespace tilewire::sim
