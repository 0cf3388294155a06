// What a kernel on a GPU and its host tell each other.
#pragma once

#include "tilewire/kernels/control.hpp"
#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/link.hpp"

namespace tilewire::cuda {

inline constexpr uint32_t kLanes = 32;
// A block is a Core: one warp runs the kernel, and the others its bulk operations. It has an SM to
// itself, and this many workers leave each thread the registers that it needs.
inline constexpr uint32_t kWorkers = 19;
inline constexpr uint32_t kBlockThreads = (1 + kWorkers) * kLanes;

inline constexpr uint32_t kMostRanks = 256;

// Why a rank's kernels have stopped. Until the host clears it, later ones end at once.
enum class Cause : uint8_t {
  kNone,
  kDisagreed,  // All ranks stop at the same exchange, and may go on.
  kTimedOut,   // `rank` did. This and the next break the communicator.
  kDeparted,   // `rank` has died, left or given up.
};

struct Halt {
  Cause cause;
  uint32_t rank;

  [[nodiscard]] TW_FN uint32_t word() const { return (rank << 8) | static_cast<uint32_t>(cause); }
  TW_FN static Halt of(uint32_t word) { return {static_cast<Cause>(word & 0xFF), word >> 8}; }
};

// In a rank's arena, for its own blocks only.
struct Control {
  static constexpr size_t kOffset = kernels::control::kTransport;

  alignas(kernels::kLineBytes) uint32_t halt;
  alignas(kernels::kLineBytes) uint32_t arrivals;  // 0 between launches
};
static_assert(sizeof(Control) <= kernels::control::kSpacing);

// In the host's memory. A kernel reads it only when a wait is long.
struct Record {
  uint8_t departed[kMostRanks];  // The host's: nonzero for such a peer, and for itself to abort.

  alignas(kernels::kLineBytes) uint32_t halt;  // Publishes the rest.
  uint8_t absent[kMostRanks];                  // after a timeout: whose notice had not come
  uint64_t label;                              // of the call that disagreed
  uint64_t round;                              // of its plan
  alignas(kernels::kLineBytes) unsigned char report[kernels::kLineBytes];
};

// Every kernel's first parameter.
struct Frame {
  // Changes with anything in this file: callers compile it into their own kernels.
  static constexpr int kVersion = 1;

  kernels::DirectLink link;
  Record* record;
  int64_t timeout_ns;
  char* shared;
  char* scratch;  // of block 0, or null if it is the blocks' dynamic shared memory
  size_t scratch_bytes;

  [[nodiscard]] TW_FN Control* control() const {
    return link.direct<Control>(link.rank(), Control::kOffset);
  }
};

}  // namespace tilewire::cuda
