// Copies that an engine makes while the core goes on. Nothing here blocks:
//
//   if (!channel.submit(core, {target, source, bytes}, event)) return Step::kBlocked;
//   ...
//   if (!event.done(core)) return Step::kBlocked;
//
// An engine goes past the cache, and is not ordered with the core's bulk operations: write_back or
// drain comes before submitting what the core wrote, and invalidate before plain loads of a target.
#pragma once

#include "tilewire/kernels/copy_formats.hpp"
#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/ring.hpp"

namespace tilewire::kernels {

// The end of a batch and of all before it in its channel. It owns nothing, and may be dropped,
// copied to another core, or tested any number of times. Until a submit accepts it, it is not done.
class CopyEvent {
 public:
  template <class Core>
  [[nodiscard]] TW_FN bool done(Core& core, Place place = TW_HERE) const {
    return record_ == nullptr ? value_ == 0 : finished(core, record_, doorbell_, value_, place);
  }

  // It is done once this word has reached this value. Plain copies leave null and 0.
  [[nodiscard]] TW_FN const TW_GLOBAL uint64_t* record() const { return record_; }
  [[nodiscard]] TW_FN uint64_t value() const { return value_; }
  // For core.assist().
  [[nodiscard]] TW_FN TW_GLOBAL void* doorbell() const { return doorbell_; }

 private:
  friend class CopyChannel;

  // A point in a batch.
  struct Cursor {
    size_t index = 0;
    size_t offset = 0;

    // Moves over the next stretch of at most `most` bytes, and returns it.
    TW_FN Copy take(const Copy* copies, size_t most) {
      const Copy& whole = copies[index];
      const Copy part{at<char>(whole.target, offset),
                      static_cast<const TW_GLOBAL char*>(whole.source) + offset,
                      smaller(whole.bytes - offset, most)};
      offset += part.bytes;
      if (offset == whole.bytes) *this = {index + 1, 0};
      return part;
    }
  };

  const TW_GLOBAL uint64_t* record_ = nullptr;
  TW_GLOBAL void* doorbell_ = nullptr;
  uint64_t value_ = UINT64_MAX;
  Cursor rest_;  // of a batch that is partly submitted
};

// One of an engine's independent rings, which executes its copies in order. One core at a time may
// submit to it. A channel that the view lacks, as all are with no engine, makes plain copies.
class CopyChannel {
 public:
  CopyChannel() = default;
  TW_FN CopyChannel(const tw_copy_view& view, uint32_t index)
      : view_(index < view.count ? static_cast<const TW_GLOBAL ChannelView*>(view.channels) + index
                                 : nullptr) {}

  // True once the whole batch is submitted, under one doorbell if the ring can hold it. False if
  // the ring is too full: call again with the same arguments, which goes on where this left off.
  template <class Core>
  [[nodiscard]] TW_FN bool submit(Core& core, const Copy* copies, size_t count, CopyEvent& event,
                                  Place place = TW_HERE) const {
    CopyEvent::Cursor rest = event.rest_;
    event = {};
    if (view_ == nullptr) {
      copy_plainly(core, copies, count, rest, place);
      event.value_ = 0;
      return true;
    }
    using Format = typename Core::CopyFormat;
    RingWriter<typename Format::Entry> ring(core, view_->ring);
    do {
      uint32_t entries = entries_for<Format>(copies, count, rest, ring.capacity());
      // A longer batch goes by halves: the core fills one while the engine drains the other.
      if (entries == ring.capacity()) entries = larger(ring.capacity() / 2, 2U) - 1;
      if (!ring.has_room(core, entries + 1, place)) {
        event.rest_ = rest;
        return false;
      }
      while (rest.index < count && (entries != 0 || copies[rest.index].bytes == 0)) {
        const Copy part = rest.take(copies, Format::kMaxBytes);
        if (part.bytes == 0) continue;
        ring.push(core, Format::data(*view_, ring.position(), part));
        --entries;
      }
      ring.push(core, Format::completion(core, *view_, ring.position(), ring.slot()));
      ring.publish(core, ring.slot(), place);
    } while (rest.index < count);
    event.record_ = view_->ring.record;
    event.doorbell_ = view_->ring.doorbell;
    event.value_ = ring.position();
    return true;
  }

  template <class Core>
  [[nodiscard]] TW_FN bool submit(Core& core, const Copy& copy, CopyEvent& event,
                                  Place place = TW_HERE) const {
    return submit(core, &copy, 1, event, place);
  }

  // Null if this channel makes plain copies.
  [[nodiscard]] TW_FN const TW_GLOBAL ChannelView* view() const { return view_; }

 private:
  // The data entries that the rest of a batch takes, counted up to `limit`.
  template <class Format>
  TW_FN static uint32_t entries_for(const Copy* copies, size_t count, CopyEvent::Cursor rest,
                                    uint32_t limit) {
    uint32_t entries = 0;
    while (rest.index < count && entries < limit) {
      if (rest.take(copies, Format::kMaxBytes).bytes != 0) ++entries;
    }
    return entries;
  }

  template <class Core>
  TW_FN static void copy_plainly(Core& core, const Copy* copies, size_t count,
                                 CopyEvent::Cursor rest, Place place) {
    while (rest.index < count) {
      const Copy part = rest.take(copies, SIZE_MAX);
      if (part.bytes == 0) continue;
      core.copy(part.target, part.source, part.bytes, place);
      core.drain();  // The next may read what this one wrote.
    }
  }

  const TW_GLOBAL ChannelView* view_ = nullptr;
};

}  // namespace tilewire::kernels
