// A write that is under way. It lands late and in pieces, and its source is read only then.
#pragma once

#include <cstring>
#include <utility>

#include "devices/sim/world.hpp"

namespace tilewire::sim {

class Transfer {
 public:
  Transfer(void* target, const void* source, size_t bytes)
      : target_(static_cast<char*>(target)),
        source_(static_cast<const char*>(source)),
        end_(bytes) {}

  [[nodiscard]] bool landed() const { return begin_ == end_; }

  void land() { move(end_ - begin_, false); }
  // All that is left half of the time, and otherwise some of its front or its back.
  void land_piece(World& world) {
    if (landed()) return;
    const size_t bytes = world.draw(2) == 0 ? end_ - begin_ : 1 + world.draw(end_ - begin_);
    move(bytes, world.draw(2) == 0);
  }

 private:
  void move(size_t bytes, bool from_back) {
    if (bytes == 0) return;
    const size_t offset = from_back ? (end_ -= bytes) : std::exchange(begin_, begin_ + bytes);
    std::memmove(target_ + offset, source_ + offset, bytes);
  }

  char* target_;
  const char* source_;
  size_t begin_ = 0;
  size_t end_;
};

}  // namespace tilewire::sim
