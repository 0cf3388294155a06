#include "devices/sim/cache.hpp"

#include <algorithm>
#include <bit>

#include "base/error.hpp"

namespace tilewire::sim {
namespace {

using kernels::kLineBytes;

constexpr uint64_t kWholeLine = UINT64_MAX;

uintptr_t line_of(uintptr_t address) { return address / kLineBytes * kLineBytes; }

template <class Action>
void for_each_bit(uint64_t mask, Action action) {
  for (; mask != 0; mask &= mask - 1) action(static_cast<size_t>(std::countr_zero(mask)));
}

}  // namespace

template <class Action>
void Cache::for_each_line(Bytes bytes, Action action) {
  if (bytes.size() == 0) return;
  for (uintptr_t line = line_of(bytes.begin); line < bytes.end; line += kLineBytes) {
    action(line, mask_of(line, bytes));
  }
}

Cache::Mask Cache::mask_of(uintptr_t line, Bytes bytes) {
  const size_t before = std::max(bytes.begin, line) - line;
  const size_t after = line + kLineBytes - std::min(bytes.end, line + kLineBytes);
  return (kWholeLine << before) & (kWholeLine >> after);
}

void Cache::fill(Line& line, Mask bytes, const char* source) {
  for_each_bit(bytes, [&](size_t i) { line.data[i] = source[i]; });
  line.valid |= bytes;
}

bool Cache::outdated(const Line& line, Mask bytes, uintptr_t address) {
  bool differs = false;
  for_each_bit(bytes & ~line.dirty,
               [&](size_t i) { differs |= line.data[i] != pointer(address)[i]; });
  return differs;
}

Cache::Line& Cache::fetch(uintptr_t address, Mask needed) {
  Line& line = lines_[address];
  const char* source = pointer(address);
  if (line.valid == 0) {
    if (const auto page = snapshot_.find(address - (address % kPageBytes));
        page != snapshot_.end()) {
      source = &page->second[address % kPageBytes];
      needed = kWholeLine;
    } else if (memory_.in_arenas(address)) {
      memory_.expect_loads({source, kLineBytes});
      needed = kWholeLine;
    }
  }
  fill(line, needed & ~line.valid, source);
  return line;
}

void Cache::load(char* value, Bytes bytes, Place place) {
  for_each_line(bytes, [&](uintptr_t address, Mask mask) {
    const Line& line = fetch(address, mask);
    if (outdated(line, mask, address)) {
      fail(TW_DEVICE_FAULT,
           "makes a stale read at {}: memory has changed since its cache fetched that line. An "
           "invalidate must come after the wait for the writer, and before the load",
           name_of(place));
    }
    for_each_bit(mask, [&](size_t i) { *value++ = line.data[i]; });
  });
}

void Cache::store(Bytes bytes, const char* value, Place place) {
  for_each_line(bytes, [&](uintptr_t address, Mask mask) {
    Line& line = fetch(address, 0);
    for_each_bit(mask, [&](size_t i) { line.data[i] = *value++; });
    line.valid |= mask;
    line.dirty |= mask;
    line.stored = place;
    dirty_lines_.insert(address);
  });
}

bool Cache::write_back(Bytes bytes, Place place) {
  if (bytes.size() == 0) return false;
  const auto first = dirty_lines_.lower_bound(line_of(bytes.begin));
  const auto end = dirty_lines_.lower_bound(bytes.end);
  if (first == end) return false;
  std::for_each(first, end, [&](uintptr_t address) {
    Line& line = lines_.at(address);
    if (outdated(line, line.valid, address)) {
      fail(TW_DEVICE_FAULT,
           "undoes another write at {}: it writes back the whole line that it stored to at {}, and "
           "the rest of that line has changed since it was fetched. Give each writer its own line",
           name_of(place), name_of(line.stored));
    }
    for_each_bit(line.dirty, [&](size_t i) { pointer(address)[i] = line.data[i]; });
    line.dirty = line.overtaken = 0;
  });
  dirty_lines_.erase(first, end);
  return true;
}

void Cache::invalidate(Bytes bytes) {
  for_each_line(bytes, [&](uintptr_t address, Mask mask) {
    Line& line = fetch(address, mask);
    fill(line, (line.valid == kWholeLine ? kWholeLine : mask) & ~line.dirty, pointer(address));
  });
}

std::optional<Place> Cache::dirty(Bytes bytes) const {
  if (bytes.size() == 0) return std::nullopt;
  for (auto address = dirty_lines_.lower_bound(line_of(bytes.begin));
       address != dirty_lines_.end() && *address < bytes.end; ++address) {
    const Line& line = lines_.at(*address);
    if ((line.dirty & mask_of(*address, bytes)) != 0) return line.stored;
  }
  return std::nullopt;
}

void Cache::overtake() {
  for (const uintptr_t address : dirty_lines_) {
    Line& line = lines_.at(address);
    line.overtaken = line.dirty;
  }
}

std::vector<std::pair<Bytes, Place>> Cache::overtaken() const {
  std::vector<std::pair<Bytes, Place>> runs;
  for (const uintptr_t address : dirty_lines_) {
    const Line& line = lines_.at(address);
    for_each_bit(line.overtaken, [&](size_t i) {
      if (runs.empty() || runs.back().first.end != address + i) {
        runs.emplace_back(Bytes(pointer(address + i), 0), line.stored);
      }
      ++runs.back().first.end;
    });
  }
  return runs;
}

}  // namespace tilewire::sim
