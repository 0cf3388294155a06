// Data as flag. Where a link delivers aligned blocks of 512 bytes whole, each block carries its own
// news of arrival, and no signal has to follow the data.
//
// Flags lie at fixed places in memory that holds nothing but blocks, so no payload can pass for
// one. They carry the round, so none has to be cleared.
#pragma once

#include "tilewire/kernels/core.hpp"

namespace tilewire::kernels::blocks {

inline constexpr size_t kBytes = 512;
inline constexpr size_t kPayloadBytes = 480;

// Follows each block's payload.
struct Flag {
  uint64_t tag;
  uint64_t length;     // of the whole message, flags included
  uint64_t unused[2];  // NOLINT(modernize-avoid-c-arrays): device code has no std::array
};
static_assert(kPayloadBytes + sizeof(Flag) == kBytes);

// How long a message is in transit.
TW_FN constexpr size_t framed_bytes(size_t payload_bytes) {
  return (payload_bytes + kPayloadBytes - 1) / kPayloadBytes * kBytes;
}

[[nodiscard]] TW_FN TW_GLOBAL Flag* flag(TW_GLOBAL char* message, size_t block) {
  return at<Flag>(message, (block * kBytes) + kPayloadBytes);
}

// Both run on until drain(). `length` is the message's.
template <class Core>
TW_FN void frame(Core& core, TW_GLOBAL char* message, size_t length, const TW_GLOBAL char* payload,
                 const TW_GLOBAL Flag* own_flag) {
  for (size_t block = 0; block < length / kBytes; ++block) {
    core.copy(message + (block * kBytes), payload + (block * kPayloadBytes), kPayloadBytes);
    // Not a store, whose write-back would take the payload's last bytes with it.
    core.copy(flag(message, block), own_flag, sizeof(Flag));
  }
}

template <class Core>
TW_FN void unframe(Core& core, TW_GLOBAL char* payload, const TW_GLOBAL char* message,
                   size_t length) {
  for (size_t block = 0; block < length / kBytes; ++block) {
    core.copy(payload + (block * kPayloadBytes), message + (block * kBytes), kPayloadBytes);
  }
}

}  // namespace tilewire::kernels::blocks
