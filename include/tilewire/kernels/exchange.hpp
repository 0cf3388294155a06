// The one synchronisation of collective kernels: every rank sends a notice to every rank.
//
// An exchange is a barrier over all cores of all ranks, an all-gather of a few bytes, and a check
// that the ranks are in the same call. It is also its own credit: a rank posts notice n + 1 only
// when it is done with the notices n, so two slots for each source are enough.
#pragma once

#include "tilewire/kernels/control.hpp"
#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/lanes.hpp"

namespace tilewire::kernels {

// The signature of a rank that refuses its own arguments. All other signatures are odd.
inline constexpr uint64_t kRefusal = 0;

// The signature of another call with the same text.
TW_FN constexpr uint64_t vary(uint64_t signature, uint64_t variant) {
  return signature + (variant << 1);
}

// How a collective kernel ended. Every rank finds the same.
enum class Outcome : uint8_t {
  kDone,
  kDisagreed,     // Signatures differed, or a rank refused. Nothing was moved.
  kNeedsRoom,     // Some rank offered too little memory. Nothing was moved: grow, and launch again.
  kNeedsWeights,  // Some rank had to send its weights first, and has: launch again.
};

// A block of a rank's arena that peers may write.
struct Offer {
  uint64_t offset;
  uint64_t bytes;
};

struct Notice {
  uint64_t signature;
  const TW_GLOBAL void* body;
  size_t bytes;  // at most control::kBodyBytes
};

template <class Link>
class Exchange {
 public:
  template <class Core>
  TW_FN Exchange(Core& core, const Link& link) : link_(link) {
    // The leader stored this in an earlier kernel, and stores again only after all have arrived.
    sequence_ = core.acquire(link_.template direct<uint64_t>(link_.rank(), control::kSequence));
  }

  [[nodiscard]] TW_FN const Link& link() const { return link_; }
  // The number of the latest exchange: equal on all ranks, and never repeated.
  [[nodiscard]] TW_FN uint64_t sequence() const { return sequence_; }

  // Begins or continues an exchange; true once it is complete. The leader calls `compose` for the
  // Notice, once all of this rank's cores have arrived.
  template <class Core, class Compose>
  TW_FN bool advance(Core& core, Compose compose, Place place = TW_HERE) {
    if (phase_ == Phase::kIdle) begin(core);
    if (phase_ == Phase::kGathering) {
      if (!core.all_arrived()) return false;
      post(core, compose(), link_.size());
    }
    return receive(core, place);
  }

  // The same in two halves, for a notice that every core knows at once, so that several can post
  // it. This one posts to the peers `first`, `first + step` and so on, and each peer needs one that
  // does.
  template <class Core>
  TW_FN void open(Core& core, const Notice& notice, uint32_t first, uint32_t step) {
    begin(core);
    for (uint32_t peer = first; peer < link_.size(); peer += step) {
      if (peer == link_.rank()) continue;
      send(core, peer, notice);
      link_.wake(core, Range{peer, peer + 1});
    }
  }

  // Call until it is true, and not after.
  template <class Core>
  TW_FN bool close(Core& core, const Notice& notice, Place place = TW_HERE) {
    if (phase_ == Phase::kGathering) {
      if (!core.all_arrived()) return false;
      post(core, notice, 1);
    }
    return receive(core, place);
  }

  // Whether `source`'s notice has come. If so, it can be read before the exchange is complete.
  template <class Core>
  [[nodiscard]] TW_FN bool heard(Core& core, uint32_t source, Place place = TW_HERE) const {
    // Pairs with the signal in send: the notice, and all that the source's cores wrote before.
    return core.reached(slot<uint64_t>(source, 0), sequence_, place);
  }

  template <class Core>
  [[nodiscard]] TW_FN bool signed_by(Core& core, uint32_t source, uint64_t signature) const {
    const auto* theirs = slot<uint64_t>(source, control::kNoticeSignature);
    core.invalidate(theirs, sizeof(uint64_t));
    return core.load(theirs) == signature;
  }

  // An exchange with no body.
  template <class Core>
  TW_FN bool barrier(Core& core, uint64_t signature, Place place = TW_HERE) {
    return advance(core, [signature] { return Notice{signature, nullptr, 0}; }, place);
  }

  // Whether every notice of the completed exchange carries `signature`.
  template <class Core>
  [[nodiscard]] TW_FN bool agreed(Core& core, uint64_t signature) const {
    return signature != kRefusal && !any(core, link_.size(), [&](auto& lane, uint32_t source) {
             return !signed_by(lane, source, signature);
           });
  }

  // The body that `source` sent. It lasts until this core begins the next exchange.
  template <class T, class Core>
  [[nodiscard]] TW_FN const TW_GLOBAL T* body(Core& core, uint32_t source,
                                              size_t bytes = sizeof(T)) const {
    const TW_GLOBAL T* data = slot<T>(source, control::kNoticeBody);
    core.invalidate(data, bytes);
    return data;
  }

  // For bulk operations: the counts at `offset` in the bodies that `sources` sent.
  [[nodiscard]] TW_FN CountRows counts(Range sources, size_t offset) const {
    return {slot<uint32_t>(sources.begin, control::kNoticeBody + offset),
            control::notice(1, 0) - control::notice(0, 0), sources.end - sources.begin};
  }

 private:
  enum class Phase : uint8_t { kIdle, kGathering, kReceiving };

  template <class T>
  [[nodiscard]] TW_FN const TW_GLOBAL T* slot(uint32_t source, size_t offset) const {
    return link_.template direct<T>(link_.rank(), control::notice(source, sequence_) + offset);
  }

  template <class Core>
  TW_FN void begin(Core& core) {
    core.drain();
    core.arrive();
    ++sequence_;
    received_ = 0;
    phase_ = core.index() == 0 ? Phase::kGathering : Phase::kReceiving;
  }

  template <class Core>
  TW_FN void send(Core& core, uint32_t peer, const Notice& notice) const {
    const size_t offset = control::notice(link_.rank(), sequence_);
    if (notice.bytes != 0) {
      link_.put(core, peer, offset + control::kNoticeBody, notice.body, notice.bytes);
    }
    link_.mark(core, peer, offset + control::kNoticeSignature, notice.signature);
    link_.signal(core, peer, offset, sequence_);
  }

  // To the `count` ranks that end with this one, which is last: its notice has the least way.
  template <class Core>
  TW_FN void post(Core& core, const Notice& notice, uint32_t count) {
    // Pairs with the acquire in the next kernel's constructor.
    link_.mark(core, link_.rank(), control::kSequence, sequence_);
    each(core, count, [&](auto& lane, uint32_t turn) {
      uint32_t peer = link_.rank() + 1 + (link_.size() - count) + turn;
      if (peer >= link_.size()) peer -= link_.size();
      send(lane, peer, notice);
    });
    link_.wake(core, Range{0, link_.size()});
    phase_ = Phase::kReceiving;
  }

  template <class Core>
  TW_FN bool receive(Core& core, Place place) {
    received_ = first_that(core, Range{received_, link_.size()}, [&](auto& lane, uint32_t source) {
      return !heard(lane, source, place);
    });
    if (received_ != link_.size()) return false;
    phase_ = Phase::kIdle;
    return true;
  }

  Link link_;
  uint64_t sequence_ = 0;
  uint32_t received_ = 0;
  Phase phase_ = Phase::kIdle;
};

}  // namespace tilewire::kernels
