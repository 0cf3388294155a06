// The entries of queue pairs. A Core names its engine's format as `QueueFormat`, which provides:
//
//   Entry, kMaxBytes                        a slot's content, and the most that one write can carry
//   slots(write)                            how many it takes
//   push(core, queue, ring, write, place)   fills them
//   reap(core, queue, place)                raises the ring's record, if the engine leaves that to
//                                           the core, and says whether it did
#pragma once

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/ring.hpp"

namespace tilewire::kernels {

inline constexpr size_t kNoWord = SIZE_MAX;

// Copies `bytes`, which may be 0, from this rank's arena to `offset` in the arena of `peer`, which
// may be this rank. Then sets the control word at `word` there to `value`, and wakes the peer.
struct RemoteWrite {
  uint32_t peer;
  size_t offset;
  const TW_GLOBAL void* source;
  size_t bytes;
  size_t word = kNoWord;
  uint64_t value = 0;
};

// What one queue pair has imported of one peer.
struct RemoteEnd {
  uint64_t port[2];  // NOLINT(modernize-avoid-c-arrays): its EID, with all 16 bytes reversed
  uint64_t arena;    // as the engine addresses it
  uint32_t path;     // tpn
  uint32_t token;    // the arena's tokenId
};

// What tw_queue_view lists. The ring's depth is a power of two, and at least 4.
struct QueueView {
  RingView ring;
  // For Ascend950QueueFormat:
  const TW_GLOBAL RemoteEnd* peers;
  uint32_t peer_count;
  const TW_GLOBAL void* completions;  // a line for each slot
  TW_GLOBAL void* completion_doorbell;
  TW_GLOBAL uint64_t* completion_tail;  // counts those that have been read, as the engine does
};

// For the engine of a CPU, which is whoever rings the doorbell.
struct CpuQueueFormat {
  using Entry = RemoteWrite;

  static constexpr size_t kMaxBytes = SIZE_MAX;

  TW_FN static uint32_t slots(const RemoteWrite& /*write*/) { return 1; }

  template <class Core>
  TW_FN static void push(Core& core, const QueueView& /*queue*/, RingWriter<Entry>& ring,
                         const RemoteWrite& write, Place /*place*/) {
    ring.push(core, write);
  }

  template <class Core>
  TW_FN static bool reap(Core& /*core*/, const QueueView& /*queue*/, Place /*place*/) {
    return false;
  }
};

// The work and completion queue entries of Ascend950's URMA engine. Its Core also has
// fault(what, code, place), which ends the launch with TW_DEVICE_FAULT.
struct Ascend950QueueFormat {
  struct Entry {
    uint64_t words[8];  // NOLINT(modernize-avoid-c-arrays): device code has no std::array
  };

  static constexpr size_t kMaxBytes = size_t{256} << 20;

  TW_FN static uint32_t slots(const RemoteWrite& write) { return write.word == kNoWord ? 1 : 2; }

  template <class Core>
  TW_FN static void push(Core& core, const QueueView& queue, RingWriter<Entry>& ring,
                         const RemoteWrite& write, Place place) {
    if (write.peer >= queue.peer_count) {
      core.fault("posts a write to a rank that does not exist:", write.peer, place);
      return;
    }
    // Asks for a completion and for strong order; the token is enabled; the target type is 1.
    constexpr uint64_t kFlags = (0x22 << 16) | (1 << 28) | (1 << 29);
    constexpr uint64_t kWrite = 3;
    constexpr uint64_t kWriteWithNotify = 5;
    constexpr uint64_t kOneSource = 1 << 24;
    const RemoteEnd end = queue.peers[write.peer];
    const bool notifies = write.word != kNoWord;
    const uint64_t token = end.token >> 8;
    const auto source = reinterpret_cast<uint64_t>(write.source);
    const uint64_t owner = owner_bit(ring.position() + queue.ring.skew, queue.ring.depth);
    const uint64_t opcode = notifies ? kWriteWithNotify : kWrite;
    Entry entry{{ring.slot() | kFlags | (owner << 31) | (opcode << 40),
                 end.path | kOneSource | (token << 32), end.port[0], end.port[1], 0,
                 end.arena + write.offset, notifies ? token : write.bytes,
                 notifies ? end.arena + write.word : source}};
    // Block by block, so the second may be the ring's first.
    for (uint32_t block = 0; block < slots(write); ++block) {
      ring.push(core, entry);
      entry = {{write.value, 0, write.bytes, source}};
    }
  }

  // Each write has one completion, in order, which names its last slot.
  template <class Core>
  TW_FN static bool reap(Core& core, const QueueView& queue, Place place) {
    const RingView& ring = queue.ring;
    // These two pair with the releases below, for a queue pair that moves between cores.
    const uint64_t first = core.acquire(queue.completion_tail, place);
    uint64_t record = core.acquire(ring.record, place);
    uint64_t tail = first;
    for (;; ++tail) {
      const auto* entry = static_cast<const TW_GLOBAL Entry*>(queue.completions);
      // Pairs with the engine's write of the entry, which follows all accesses of its write.
      const uint64_t word = core.acquire(entry[tail & (ring.depth - 1)].words, place);
      if (((word >> 2) & 1) != owner_bit(tail, ring.depth)) break;
      if (const auto status = static_cast<uint32_t>(word) >> 16; status != 0) {
        core.fault("finds that a write has failed, with status and substatus", status, place);
        break;
      }
      record += 1 + (((word >> 32) - (record + ring.skew)) & (ring.depth - 1));
    }
    if (tail == first) return false;
    core.release(queue.completion_tail, tail, place);
    core.release(const_cast<TW_GLOBAL uint64_t*>(ring.record), record, place);
    core.doorbell(queue.completion_doorbell, static_cast<uint32_t>(tail & 0xFFFFFF), place);
    return true;
  }

 private:
  // 1 on even laps.
  TW_FN static uint64_t owner_bit(uint64_t counter, uint32_t depth) {
    return (counter & depth) == 0 ? 1 : 0;
  }
};

}  // namespace tilewire::kernels
