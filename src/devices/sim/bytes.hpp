// Ranges of addresses, and their lines and pages.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "tilewire/kernels/core.hpp"

namespace tilewire::sim {

using kernels::kLineBytes;
inline constexpr size_t kPageBytes = 4096;

using LineData = std::array<char, kLineBytes>;
using Page = std::array<char, kPageBytes>;

// A bit for each byte of a line.
using Mask = uint64_t;
inline constexpr Mask kWholeLine = UINT64_MAX;

struct Bytes {
  Bytes(const void* data, size_t size)
      : begin(reinterpret_cast<uintptr_t>(data)), end(begin + size) {}

  [[nodiscard]] size_t size() const { return end - begin; }
  [[nodiscard]] bool overlaps(Bytes other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
  [[nodiscard]] bool contains(Bytes other) const {
    return begin <= other.begin && other.end <= end;
  }

  uintptr_t begin;
  uintptr_t end;
};

inline char* pointer(uintptr_t address) {
  return reinterpret_cast<char*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline uintptr_t line_of(uintptr_t address) { return address / kLineBytes * kLineBytes; }
inline uintptr_t page_of(uintptr_t address) { return address / kPageBytes * kPageBytes; }

// Which bytes of `line`, which they overlap, are among `bytes`.
inline Mask mask_of(uintptr_t line, Bytes bytes) {
  const size_t before = std::max(bytes.begin, line) - line;
  const size_t after = line + kLineBytes - std::min(bytes.end, line + kLineBytes);
  return (kWholeLine << before) & (kWholeLine >> after);
}

template <class Action>
void for_each_line(Bytes bytes, Action action) {
  if (bytes.size() == 0) return;
  for (uintptr_t line = line_of(bytes.begin); line < bytes.end; line += kLineBytes) {
    action(line, mask_of(line, bytes));
  }
}

template <class Action>
void for_each_byte(Mask mask, Action action) {
  for (; mask != 0; mask &= mask - 1) action(static_cast<size_t>(std::countr_zero(mask)));
}

inline void copy_bytes(char* target_line, const char* source_line, Mask mask) {
  for_each_byte(mask, [&](size_t i) { target_line[i] = source_line[i]; });
}

}  // namespace tilewire::sim
