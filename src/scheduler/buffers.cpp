#include "scheduler/buffers.hpp"

#include <algorithm>
#include <iterator>

namespace tilewire::scheduler {

void Buffers::Stretch::make_room() {
  std::erase_if(readers, [](const TaskRef& reader) { return reader.get() == nullptr; });
  readers.reserve(std::max<size_t>(4, 2 * readers.size()));
}

Buffers::Stretch& Buffers::carve(uintptr_t begin, uintptr_t end) {
  if (stretches_.size() >= limit_) forget_unused();
  const auto next = stretches_.upper_bound(begin);
  auto found = next == stretches_.begin() ? stretches_.end() : std::prev(next);
  if (found == stretches_.end() || found->second.end <= begin) {
    const uintptr_t gap_end = next == stretches_.end() ? end : std::min(end, next->first);
    found = stretches_.emplace_hint(next, begin, Stretch{gap_end});
  } else {
    if (found->first < begin) found = split(found, begin);
    if (found->second.end > end) split(found, end);
  }
  recent_[place_of(begin)] = &*found;
  return found->second;
}

// Returns the upper part.
Buffers::Map::iterator Buffers::split(Map::iterator whole, uintptr_t at) {
  const auto upper = stretches_.emplace_hint(std::next(whole), at, whole->second);
  whole->second.end = at;
  return upper;
}

void Buffers::forget_unused() {
  std::ranges::fill(recent_, nullptr);
  std::erase_if(stretches_, [](const Map::value_type& entry) {
    const Stretch& stretch = entry.second;
    return stretch.writer.get() == nullptr && std::ranges::none_of(stretch.readers, &TaskRef::get);
  });
  limit_ = std::max(kLeastLimit, 2 * stretches_.size());
  recent_ = std::vector<Map::value_type*>(std::bit_ceil(2 * limit_));
}

}  // namespace tilewire::scheduler
