// A *Link* reaches the ranks' arenas, this rank's included, by rank and offset:
//
//   rank(), size()
//   maps(peer)                           false for a peer on another host
//   direct(peer, offset)                 a pointer that the rank's cores can use, if it maps `peer`
//   put(core, peer, offset, source, n)   copies bytes; `source` is free again after core.drain()
//   signal(core, peer, offset, value)    sets a control word, after this core's earlier puts to
//                                        `peer` and to the ranks that it maps
//   mark(core, peer, offset, value)      sets a word that the next signal to `peer` publishes
//   wake(core, peers)                    follows signals, for peers that may be asleep
#pragma once

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/lanes.hpp"

namespace tilewire::kernels {

// Arenas that are all mapped, `stride` bytes apart, for peers that never sleep.
class DirectLink {
 public:
  TW_FN DirectLink(TW_GLOBAL char* base, size_t stride, uint32_t rank, uint32_t size)
      : base_(base), stride_(stride), rank_(rank), size_(size) {}

  [[nodiscard]] TW_FN uint32_t rank() const { return rank_; }
  [[nodiscard]] TW_FN uint32_t size() const { return size_; }
  [[nodiscard]] TW_FN static bool maps(uint32_t /*peer*/) { return true; }

  template <class T = char>
  [[nodiscard]] TW_FN TW_GLOBAL T* direct(uint32_t peer, size_t offset) const {
    return at<T>(base_, (peer * stride_) + offset);
  }

  template <class Core>
  TW_FN void put(Core& core, uint32_t peer, size_t offset, const TW_GLOBAL void* source,
                 size_t bytes, Place place = TW_HERE) const {
    core.copy(direct(peer, offset), source, bytes, place);
  }

  template <class Core>
  TW_FN void signal(Core& core, uint32_t peer, size_t offset, uint64_t value) const {
    core.drain();
    // Pairs with the acquire of whoever waits on this word: Exchange::advance, Window::arrived.
    core.release(direct<uint64_t>(peer, offset), value);
  }

  template <class Core>
  TW_FN void mark(Core& core, uint32_t peer, size_t offset, uint64_t value) const {
    set_word(core, direct<uint64_t>(peer, offset), value);
  }

  template <class Core>
  TW_FN void wake(Core& /*core*/, Range /*peers*/) const {}

 private:
  TW_GLOBAL char* base_;
  size_t stride_;
  uint32_t rank_;
  uint32_t size_;
};

}  // namespace tilewire::kernels
