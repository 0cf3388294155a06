// Symmetric memory as a kernel sees it: puts, and counters from each rank to each rank.
#pragma once

#include "tilewire/kernels/core.hpp"

namespace tilewire::kernels {

// A rank's part of a window starts with its counters. Each has one writer, so none needs an atomic
// add: the writer keeps what it has sent in its own part.
struct WindowLayout {
  uint32_t ranks;
  uint32_t signals;

  [[nodiscard]] TW_FN constexpr size_t received(uint32_t source, uint32_t signal) const {
    return ((size_t{signal} * ranks) + source) * kLineBytes;
  }
  [[nodiscard]] TW_FN constexpr size_t sent(uint32_t peer, uint32_t signal) const {
    return received(0, signals) + (((size_t{signal} * ranks) + peer) * sizeof(uint64_t));
  }
  [[nodiscard]] TW_FN constexpr size_t data() const {
    return round_up(sent(0, signals), 2 * kLineBytes);
  }
};

// Nothing is checked. One core at a time may raise a given signal to a given peer.
template <class Link>
class Window {
 public:
  TW_FN Window(const Link& link, const tw_window_view& view)
      : link_(link), view_(view), layout_{link.size(), view.signals} {}

  [[nodiscard]] TW_FN uint32_t rank() const { return link_.rank(); }
  [[nodiscard]] TW_FN uint32_t size() const { return link_.size(); }

  // The start of `peer`'s part; null if that is on another host.
  template <class T = char>
  [[nodiscard]] TW_FN TW_GLOBAL T* data(uint32_t peer) const {
    return link_.maps(peer) ? link_.template direct<T>(peer, data_offset(peer)) : nullptr;
  }

  // `source` is free again after core.drain().
  template <class Core>
  TW_FN void put(Core& core, uint32_t peer, size_t offset, const TW_GLOBAL void* source,
                 size_t bytes, Place place = TW_HERE) const {
    link_.put(core, peer, data_offset(peer) + offset, source, bytes, place);
  }

  // Adds 1 to this rank's counter on `peer`, after this core's earlier bulk operations.
  template <class Core>
  TW_FN void signal(Core& core, uint32_t peer, uint32_t signal) const {
    link_.signal(core, peer, signal_offset(peer, signal), next_signal(core, peer, signal));
    link_.wake(core, Range{peer, peer + 1});
  }

  // For a queue pair's writes: where `peer`'s part, and this rank's counter on it, lie in its
  // arena.
  [[nodiscard]] TW_FN size_t data_offset(uint32_t peer) const {
    return view_.offsets[peer] + layout_.data();
  }
  [[nodiscard]] TW_FN size_t signal_offset(uint32_t peer, uint32_t signal) const {
    return view_.offsets[peer] + layout_.received(rank(), signal);
  }
  // Counts one more signal as sent, and returns the value that the caller must set its counter to.
  template <class Core>
  [[nodiscard]] TW_FN uint64_t next_signal(Core& core, uint32_t peer, uint32_t signal) const {
    TW_GLOBAL uint64_t* sent = own_word(layout_.sent(peer, signal));
    // These two pair with each other, for a sender that moves between cores.
    const uint64_t count = core.acquire(sent) + 1;
    core.release(sent, count);
    return count;
  }

  // The word that counts `source`'s signals, and what it holds after `count` of them.
  [[nodiscard]] TW_FN const TW_GLOBAL uint64_t* counter(uint32_t source, uint32_t signal) const {
    return own_word(layout_.received(source, signal));
  }
  [[nodiscard]] TW_FN uint64_t value_after(uint64_t count) const {
    return count > UINT64_MAX - view_.start ? UINT64_MAX : view_.start + count;
  }

  template <class Core>
  [[nodiscard]] TW_FN uint64_t count(Core& core, uint32_t source, uint32_t signal,
                                     Place place = TW_HERE) const {
    // Pairs with the release in Link::signal: all that the source published before.
    return core.acquire(counter(source, signal), place) - view_.start;
  }

  // Whether `source` has signalled `count` times. If so, all that it published before is visible.
  template <class Core>
  [[nodiscard]] TW_FN bool arrived(Core& core, uint32_t source, uint32_t signal, uint64_t count,
                                   Place place = TW_HERE) const {
    // Pairs with the release in Link::signal.
    return core.reached(counter(source, signal), value_after(count), place);
  }

 private:
  [[nodiscard]] TW_FN TW_GLOBAL uint64_t* own_word(size_t offset) const {
    return link_.template direct<uint64_t>(rank(), view_.offsets[rank()] + offset);
  }

  Link link_;
  tw_window_view view_;
  WindowLayout layout_;
};

// Waits until the counters of one signal from `sources` have risen, in sum, by `count`.
template <class Link>
class AwaitSignals {
 public:
  TW_FN AwaitSignals(const Window<Link>& window, Range sources, uint32_t signal, uint64_t count)
      : window_(window), sources_(sources), signal_(signal), count_(count) {}

  template <class Core>
  TW_FN Step step(Core& core) {
    seen_ = 0;
    for (uint32_t source = sources_.begin; source < sources_.end; ++source) {
      seen_ += window_.count(core, source, signal_);
    }
    return seen_ >= count_ ? Step::kDone : Step::kBlocked;
  }

  [[nodiscard]] TW_FN uint64_t seen() const { return seen_; }

 private:
  Window<Link> window_;
  Range sources_;
  uint32_t signal_;
  uint64_t count_;
  uint64_t seen_ = 0;
};

}  // namespace tilewire::kernels
