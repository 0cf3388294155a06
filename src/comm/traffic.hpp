// A host thread's transfers to and from other hosts, and its waits for them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tilewire/kernels/core.hpp"

namespace tilewire {

class Communicator;
class Wait;

// For a communicator that has a network. Its calls throw as Wait::run does. A timeout, which comes
// only if nothing moves for that long, is thrown too, and breaks nothing.
class Traffic {
 public:
  Traffic(Communicator& comm, Wait& wait) : comm_(comm), wait_(wait) {}

  // Returns once `source` is free. Bytes for a peer that has departed are lost.
  void put(uint32_t peer, size_t offset, const void* source, size_t bytes) const;
  // However it ends, nothing writes to `target` afterwards.
  void get(uint32_t peer, size_t offset, void* target, size_t bytes) const;
  // Returns once all that has been sent to `peers` has landed, but for those that have departed.
  void flush(kernels::Range peers) const;

 private:
  template <class Step>
  void run(const uint32_t& peer, Step step) const;

  Communicator& comm_;
  Wait& wait_;
};

}  // namespace tilewire
