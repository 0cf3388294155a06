#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

namespace tilewire::shm {

struct Extent {
  size_t offset = 0;
  size_t bytes = 0;

  [[nodiscard]] size_t end() const { return offset + bytes; }
};

// A set of free ranges, in which neighbours merge. There are few in practice, so two sorted arrays
// beat trees, and they allocate nothing once reserve() has made room.
class Extents {
 public:
  void reserve(size_t count) {
    if (count <= by_offset_.capacity()) return;
    by_size_.reserve(2 * count);
    by_offset_.reserve(2 * count);
  }

  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] std::span<const Extent> by_size() const { return by_size_; }

  // The smallest that holds `bytes`. This and the next two give an empty extent if there is none.
  [[nodiscard]] Extent best_fit(size_t bytes) const {
    const auto found = std::ranges::lower_bound(by_size_, bytes, {}, &Extent::bytes);
    return found == by_size_.end() ? Extent{} : *found;
  }

  [[nodiscard]] Extent largest() const { return by_size_.empty() ? Extent{} : by_size_.back(); }

  [[nodiscard]] Extent ending_at(size_t end) const {
    const auto found = std::ranges::lower_bound(by_offset_, end, {}, &Extent::end);
    return found != by_offset_.end() && found->end() == end ? *found : Extent{};
  }

  void add(Extent extent) {
    if (extent.bytes == 0) return;
    bytes_ += extent.bytes;
    auto next = std::ranges::lower_bound(by_offset_, extent.offset, {}, &Extent::offset);
    if (next != by_offset_.end() && next->offset == extent.end()) {
      extent.bytes += next->bytes;
      next = erase(next);
    }
    if (next != by_offset_.begin() && next[-1].end() == extent.offset) {
      extent = {next[-1].offset, next[-1].bytes + extent.bytes};
      next = erase(next - 1);
    }
    insert(next, extent);
  }

  // `part` lies within one extent of the set.
  void remove(Extent part) {
    bytes_ -= part.bytes;
    auto place = std::ranges::upper_bound(by_offset_, part.offset, {}, &Extent::offset) - 1;
    const Extent whole = *place;
    place = erase(place);
    if (part.end() != whole.end()) place = insert(place, {part.end(), whole.end() - part.end()});
    if (part.offset != whole.offset) insert(place, {whole.offset, part.offset - whole.offset});
  }

 private:
  using Place = std::vector<Extent>::iterator;

  Place place_by_size(Extent extent) {
    return std::ranges::lower_bound(by_size_, extent, [](Extent a, Extent b) {
      return a.bytes != b.bytes ? a.bytes < b.bytes : a.offset < b.offset;
    });
  }

  Place insert(Place place, Extent extent) {
    by_size_.insert(place_by_size(extent), extent);
    return by_offset_.insert(place, extent);
  }

  Place erase(Place place) {
    by_size_.erase(place_by_size(*place));
    return by_offset_.erase(place);
  }

  std::vector<Extent> by_offset_;
  std::vector<Extent> by_size_;
  size_t bytes_ = 0;
};

}  // namespace tilewire::shm
