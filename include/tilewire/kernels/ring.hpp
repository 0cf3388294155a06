// A ring of entries that a core fills and an engine finishes in order, whatever the entries mean.
//
// Entries are numbered by 64-bit positions, which only grow. The *tail* is the position after the
// last entry submitted. The *record* is a position before which the engine has finished them all,
// so it is both the news of their completion and the credit for their slots.
#pragma once

#include "tilewire/kernels/core.hpp"

namespace tilewire::kernels {

// Made by the host. The entries start a line; the tail and the record each have one to themselves.
struct RingView {
  TW_GLOBAL void* entries;
  TW_GLOBAL void* doorbell;
  TW_GLOBAL uint64_t* tail;
  const TW_GLOBAL uint64_t* record;
  uint32_t depth;  // slots
  uint32_t skew;   // Position p lies in slot (p + skew) mod depth.
};

// Whether an engine has finished all entries before `position`. If so, what they wrote is visible.
template <class Core>
[[nodiscard]] TW_FN bool finished(Core& core, const TW_GLOBAL uint64_t* record,
                                  TW_GLOBAL void* doorbell, uint64_t position, Place place) {
  // Both pair with the engine's write of the record, which follows all accesses of those entries.
  return core.reached(record, position, place) ||
         (core.assist(doorbell) && core.reached(record, position, place));
}

// One submission. It starts from the tail in memory, so a ring may pass between cores and launches.
template <class Entry>
class RingWriter {
 public:
  template <class Core>
  TW_FN RingWriter(Core& core, const RingView& ring)
      : RingWriter(ring, core.acquire(ring.tail)) {}  // Pairs with the release in publish.

  // Goes on with a submission that has not been published.
  TW_FN RingWriter(const RingView& ring, uint64_t position)
      : ring_(ring),
        position_(position),
        slot_(static_cast<uint32_t>((position_ + ring.skew) % ring.depth)) {}

  // Of the next entry.
  [[nodiscard]] TW_FN uint64_t position() const { return position_; }
  [[nodiscard]] TW_FN uint32_t slot() const { return slot_; }

  // One slot stays empty, or a full ring would look like an empty one to the engine.
  [[nodiscard]] TW_FN uint32_t capacity() const { return ring_.depth - 1; }

  // The record at which there is room for `entries` more.
  [[nodiscard]] TW_FN uint64_t credit_for(uint32_t entries) const {
    return larger<uint64_t>(position_ + entries, capacity()) - capacity();
  }

  template <class Core>
  [[nodiscard]] TW_FN bool has_room(Core& core, uint32_t entries, Place place = TW_HERE) const {
    return finished(core, ring_.record, ring_.doorbell, credit_for(entries), place);
  }

  template <class Core>
  TW_FN void push(Core& core, const Entry& entry, Place place = TW_HERE) {
    TW_GLOBAL Entry* target = static_cast<TW_GLOBAL Entry*>(ring_.entries) + slot_;
    core.store(target, entry, place);
    core.write_back(target, sizeof(Entry), place);
    ++position_;
    if (++slot_ == ring_.depth) slot_ = 0;
  }

  // Hands the entries to the engine. `value` is the new tail, as its doorbell wants it.
  template <class Core>
  TW_FN void publish(Core& core, uint32_t value, Place place = TW_HERE) const {
    core.release(ring_.tail, position_);  // Pairs with the acquire in the next writer.
    core.doorbell(ring_.doorbell, value, place);
  }

 private:
  RingView ring_;
  uint64_t position_;
  uint32_t slot_;
};

}  // namespace tilewire::kernels
