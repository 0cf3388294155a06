#include "scheduler/buffers.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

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
    found = index(stretches_.emplace_hint(next, begin, Stretch{gap_end}));
  } else {
    if (found->first < begin) found = split(found, begin);
    if (found->second.end > end) split(found, end);
  }
  return found->second;
}

// Returns the upper part.
Buffers::Map::iterator Buffers::split(Map::iterator whole, uintptr_t at) {
  const auto upper = index(stretches_.emplace_hint(std::next(whole), at, whole->second));
  whole->second.end = at;
  return upper;
}

Buffers::Map::iterator Buffers::index(Map::iterator entry) {
  entry->second.same_bucket = std::exchange(bucket_of(entry->first), &*entry);
  return entry;
}

void Buffers::forget_unused() {
  const auto unused = [](const Map::value_type& entry) {
    const Stretch& stretch = entry.second;
    return stretch.writer.get() == nullptr && std::ranges::none_of(stretch.readers, &TaskRef::get);
  };
  const size_t used = stretches_.size() - std::ranges::count_if(stretches_, unused);
  const size_t limit = std::max(kLeastLimit, 2 * used);
  buckets_ = std::vector<Map::value_type*>(std::bit_ceil(2 * limit));  // The one step that throws.
  limit_ = limit;
  std::erase_if(stretches_, unused);
  for (auto entry = stretches_.begin(); entry != stretches_.end(); ++entry) index(entry);
}

}  // namespace tilewire::scheduler
