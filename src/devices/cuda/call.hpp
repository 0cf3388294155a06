// The library's kernels on a GPU, as the host launches them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tilewire::cuda {

// The first three take a Frame, their Args and a Call.
enum class Entry : uint8_t { kGather, kDispatch, kCombine, kRestride, kSignal };
inline constexpr size_t kEntries = 5;

struct Call {
  uint64_t label = 0;  // Comes back in the Record, to say which call disagreed.
  // Where a dispatch leaves its exchange's number, or 0 if it fails. A combine's signature takes
  // it in: the host cannot know it, since graphs replay.
  uint64_t* round = nullptr;
  bool awaited = true;   // The host waits, and reads the report in the Record.
  bool resumes = false;  // It clears a disagreement first.
};

// Larger scratch lies in the arena, not in a block's shared memory.
inline constexpr size_t kMostNearScratch = size_t{32} << 10;

}  // namespace tilewire::cuda
