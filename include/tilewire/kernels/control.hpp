// The start of every rank's arena. Each word has one writer and shares its line with no other's.
#pragma once

#include "tilewire/kernels/core.hpp"

namespace tilewire::kernels::control {

// Two lines apart, because CPUs fetch lines in pairs.
inline constexpr size_t kSpacing = 2 * kLineBytes;

// Zero until the owner gives up or leaves. After that, nothing read from its arena can be trusted.
inline constexpr size_t kState = 0;
// Nonzero once the owner has left and none of its threads can touch a peer's memory any more.
inline constexpr size_t kGone = kState + sizeof(uint64_t);
// The number of the owner's latest exchange.
inline constexpr size_t kSequence = kSpacing;
// The number of the last exchange of the owner's last completed call.
inline constexpr size_t kFinished = 2 * kSpacing;
// One more than the rank that the owner's call last waited for, outside an exchange; or 0.
inline constexpr size_t kAwaited = kFinished + sizeof(uint64_t);
// Belongs to the transport.
inline constexpr size_t kTransport = 3 * kSpacing;

// A notice is a sequence word, a signature, and a body with room for the counts of 1,024 experts.
inline constexpr size_t kNoticeBytes = 4096 + kSpacing;
inline constexpr size_t kNoticeSignature = 8;
inline constexpr size_t kNoticeBody = 16;
inline constexpr size_t kBodyBytes = kNoticeBytes - kNoticeBody;

// Where a rank receives `source`'s notice of exchange `sequence`.
TW_FN constexpr size_t notice(uint32_t source, uint64_t sequence) {
  return (4 * kSpacing) + (((2 * size_t{source}) + (sequence & 1)) * kNoticeBytes);
}

// A word that the owner writes for `reader` to time. Belongs to the transport.
TW_FN constexpr size_t probe(uint32_t ranks, uint32_t reader) {
  return notice(ranks, 0) + (reader * kSpacing);
}

TW_FN constexpr size_t bytes(uint32_t ranks) { return probe(ranks, ranks); }

}  // namespace tilewire::kernels::control
