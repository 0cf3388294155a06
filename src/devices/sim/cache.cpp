#include "devices/sim/cache.hpp"

#include "base/error.hpp"

namespace tilewire::sim {

bool Cache::outdated(const Line& line, Mask bytes, uintptr_t address) {
  bool differs = false;
  for_each_byte(bytes & ~line.dirty,
                [&](size_t i) { differs |= line.data[i] != pointer(address)[i]; });
  return differs;
}

Cache::Line& Cache::fetch(uintptr_t address, Mask needed) {
  const auto [entry, fresh] = lines_.try_emplace(address);
  Line& line = entry->second;
  if (fresh) line.whole = memory_.in_arenas(address) || past_.has_page(address);
  const Mask missing = (line.whole ? kWholeLine : needed) & ~line.valid;
  if (missing == 0) return line;
  copy_bytes(line.data.data(), pointer(address),
             missing & ~past_.recall(address, missing, line.data));
  line.valid |= missing;
  return line;
}

void Cache::load(char* value, Bytes bytes, Place place) {
  for_each_line(bytes, [&](uintptr_t address, Mask mask) {
    memory_.note_load(address);
    const Line& line = fetch(address, mask);
    if (outdated(line, mask, address)) {
      fail(TW_DEVICE_FAULT,
           "makes a stale read at {}: memory has changed since its cache fetched that line. An "
           "invalidate must come after the wait for the writer, and before the load",
           name_of(place));
    }
    for_each_byte(mask, [&](size_t i) { *value++ = line.data[i]; });
    if (before_invalidate_.contains(address)) learn();  // It polls with plain loads.
  });
}

void Cache::store(Bytes bytes, const char* value, Place place) {
  for_each_line(bytes, [&](uintptr_t address, Mask mask) {
    Line& line = fetch(address, 0);
    for_each_byte(mask, [&](size_t i) { line.data[i] = *value++; });
    line.valid |= mask;
    line.dirty |= mask;
    line.stored = place;
    dirty_lines_.insert(address);
    stored_lines_.insert(address);
    before_invalidate_.erase(address);
  });
}

bool Cache::write_back(Bytes bytes, Place place) {
  if (bytes.size() == 0) return false;
  bool any = false;
  auto next = dirty_lines_.lower_bound(line_of(bytes.begin));
  while (next != dirty_lines_.end() && *next < bytes.end) {
    const uintptr_t address = *next++;
    Line& line = lines_.at(address);
    if (line.whole && outdated(line, kWholeLine, address)) {
      fail(TW_DEVICE_FAULT,
           "undoes another write at {}: it writes back the whole line that it stored to at {}, and "
           "the rest of that line has changed since it was fetched. Give each writer its own line, "
           "or wait for that write and invalidate before storing",
           name_of(place), name_of(line.stored));
    }
    const Mask written = line.whole ? line.dirty : line.dirty & mask_of(address, bytes);
    for_each_byte(written, [&](size_t i) { past_.keep({pointer(address + i), 1}); });
    copy_bytes(pointer(address), line.data.data(), written);
    any |= written != 0;
    line.dirty &= ~written;
    line.overtaken &= ~written;
    if (line.overtaken == 0) overtaken_lines_.erase(address);
    if (line.dirty == 0) dirty_lines_.erase(address);
  }
  return any;
}

void Cache::invalidate(Bytes bytes) {
  for_each_line(bytes, [&](uintptr_t address, Mask mask) {
    Line& line = fetch(address, mask);
    const Mask clean = (line.whole ? kWholeLine : mask) & ~line.dirty;
    if (line.lessons == lessons_ && outdated(line, clean, address)) {
      before_invalidate_.try_emplace(address, line);
    }
    copy_bytes(line.data.data(), pointer(address), clean);
    // Other bytes of the host's line may still have to be invalidated.
    if (line.whole) line.lessons = lessons_;
  });
}

void Cache::learn() {
  before_invalidate_.clear();
  ++lessons_;
}

void Cache::end_wait() {
  for (const auto& [address, before] : before_invalidate_) {
    Line& line = lines_.at(address);
    copy_bytes(line.data.data(), before.data.data(), before.valid & ~before.dirty);
  }
  learn();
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
  for (const uintptr_t address : std::exchange(stored_lines_, {})) {
    Line& line = lines_.at(address);
    line.overtaken = line.dirty;
    if (line.dirty != 0) overtaken_lines_.insert(address);
  }
}

std::vector<std::pair<Bytes, Place>> Cache::overtaken(size_t most) const {
  std::vector<std::pair<Bytes, Place>> runs;
  for (const uintptr_t address : overtaken_lines_) {
    if (most-- == 0) break;
    const Line& line = lines_.at(address);
    for_each_byte(line.overtaken, [&](size_t i) {
      if (runs.empty() || runs.back().first.end != address + i) {
        runs.emplace_back(Bytes(pointer(address + i), 0), line.stored);
      }
      ++runs.back().first.end;
    });
  }
  return runs;
}

}  // namespace tilewire::sim
