// Writes to any rank's arena, which an engine makes while the core goes on. Nothing here blocks:
//
//   if (!queue.post(core, {peer, offset, source, bytes, word, value})) return Step::kBlocked;
//   queue.ring(core);
//   ...
//   if (!queue.quiet(core)) return Step::kBlocked;
//
// An engine goes past the cache, and is not ordered with the core's bulk operations: write_back or
// drain comes before posting what the core wrote, and invalidate before plain loads of a target.
// Writes land in any order, but a word is set only after its own write's data, and after the same
// queue pair's earlier writes to that word. A kernel is done only when its sources are free.
#pragma once

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/queue_formats.hpp"
#include "tilewire/kernels/ring.hpp"

namespace tilewire::kernels {

// One core at a time may use a queue pair. All that it has rung is in memory, so another core or a
// later launch goes on with an object of its own; what it has not rung is then forgotten.
class QueuePair {
 public:
  QueuePair() = default;
  // `index` is less than `view.count`.
  TW_FN QueuePair(const tw_queue_view& view, uint32_t index)
      : view_(static_cast<const TW_GLOBAL QueueView*>(view.queues) + index) {}

  // False if the ring is full; it has then been rung, so that room comes. A write of more than the
  // format's kMaxBytes may be partly posted by then, and must be the next to be tried.
  template <class Core>
  [[nodiscard]] TW_FN bool post(Core& core, const RemoteWrite& write, Place place = TW_HERE) {
    using Format = typename Core::QueueFormat;
    if (write.bytes == 0 && write.word == kNoWord) return true;
    // Pairs with the release in RingWriter::publish.
    if (!unrung_) position_ = core.acquire(view_->ring.tail);
    do {
      RemoteWrite part = write;
      part.offset += sent_;
      part.source = static_cast<const TW_GLOBAL char*>(write.source) + sent_;
      part.bytes = smaller(write.bytes - sent_, size_t{Format::kMaxBytes});
      const bool last = sent_ + part.bytes == write.bytes;
      if (!last) part.word = kNoWord;

      RingWriter<typename Format::Entry> writer(view_->ring, position_);
      // A word follows only its own part, so the others must have landed.
      const bool fenced = sent_ != 0 && part.word != kNoWord;
      const uint64_t credit = fenced ? position_ : writer.credit_for(Format::slots(part));
      if (!done(core, credit, place)) {
        if (!unrung_) return false;
        ring(core, place);
        if (!done(core, credit, place)) return false;
      }
      Format::push(core, *view_, writer, part, place);
      posted_ = position_ = writer.position();
      unrung_ = true;
      sent_ = last ? 0 : sent_ + part.bytes;
    } while (sent_ != 0);
    return true;
  }

  // Hands the engine all that has been posted, under one doorbell.
  template <class Core>
  TW_FN void ring(Core& core, Place place = TW_HERE) {
    if (!unrung_) return;
    unrung_ = false;
    const RingWriter<typename Core::QueueFormat::Entry> writer(view_->ring, position_);
    writer.publish(core, static_cast<uint32_t>(position_ + view_->ring.skew), place);
  }

  // A ticket for all that this object has posted so far.
  [[nodiscard]] TW_FN uint64_t posted() const { return posted_; }

  // Whether the sources of a ticket's writes are free, and a later signal to their peers lands
  // after them. That takes a ring().
  template <class Core>
  [[nodiscard]] TW_FN bool done(Core& core, uint64_t ticket, Place place = TW_HERE) const {
    if (ticket == 0) return true;
    const RingView& ring = view_->ring;
    return finished(core, ring.record, ring.doorbell, ticket, place) ||
           (Core::QueueFormat::reap(core, *view_, place) &&
            finished(core, ring.record, ring.doorbell, ticket, place));
  }

  template <class Core>
  [[nodiscard]] TW_FN bool quiet(Core& core, Place place = TW_HERE) {
    ring(core, place);
    return done(core, posted_, place);
  }

 private:
  const TW_GLOBAL QueueView* view_ = nullptr;
  uint64_t position_ = 0;  // of the next entry
  uint64_t posted_ = 0;
  size_t sent_ = 0;  // of a write that is partly posted
  bool unrung_ = false;
};

}  // namespace tilewire::kernels
