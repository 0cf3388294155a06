#include "devices/sim/past.hpp"

#include <algorithm>
#include <cstring>

namespace tilewire::sim {
namespace {

// A kernel that forgets to invalidate a long write forgets its start too.
constexpr size_t kMostBytesOfAWrite = 4096;
constexpr size_t kMostLines = size_t{1} << 16;

}  // namespace

void Past::keep_pages(Bytes bytes) {
  if (bytes.size() == 0) return;
  for (uintptr_t page = page_of(bytes.begin); page < bytes.end; page += kPageBytes) {
    std::memcpy(pages_[page].data(), pointer(page), kPageBytes);
  }
}

void Past::keep(Bytes bytes) {
  bytes.end = std::min(bytes.end, bytes.begin + kMostBytesOfAWrite);
  for_each_line(bytes, [&](uintptr_t address, Mask mask) {
    if (lines_.size() == kMostLines || has_page(address)) return;
    Line& line = lines_[address];
    copy_bytes(line.data.data(), pointer(address), mask & ~line.kept);
    line.kept |= mask;
  });
}

Mask Past::recall(uintptr_t line, Mask wanted, LineData& target) const {
  if (const auto page = pages_.find(page_of(line)); page != pages_.end()) {
    copy_bytes(target.data(), &page->second[line - page->first], wanted);
    return wanted;
  }
  const auto found = lines_.find(line);
  if (found == lines_.end()) return 0;
  copy_bytes(target.data(), found->second.data.data(), wanted & found->second.kept);
  return wanted & found->second.kept;
}

}  // namespace tilewire::sim
