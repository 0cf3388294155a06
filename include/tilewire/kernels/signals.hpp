// Counters from each rank to each rank, for one-sided protocols.
#pragma once

#include "tilewire/kernels/core.hpp"

namespace tilewire::kernels {

// A rank's counters, at some offset of its arena. Each has one writer, so none needs an atomic add.
struct SignalBoard {
  uint32_t ranks;
  uint32_t signals;

  [[nodiscard]] TW_FN constexpr size_t word(uint32_t source, uint32_t signal) const {
    return ((size_t{signal} * ranks) + source) * kLineBytes;
  }
  [[nodiscard]] TW_FN constexpr size_t bytes() const { return word(0, signals); }
};

// Waits until the counters of one signal from `sources` have risen, in sum, by `count`.
class AwaitSignals {
 public:
  TW_FN AwaitSignals(TW_GLOBAL void* counters, SignalBoard board, Range sources, uint32_t signal,
                     uint64_t start, uint64_t count)
      : counters_(counters),
        board_(board),
        sources_(sources),
        signal_(signal),
        start_(start),
        count_(count) {}

  template <class Core>
  TW_FN Step step(Core& core) {
    seen_ = 0;
    for (uint32_t source = sources_.begin; source < sources_.end; ++source) {
      // Pairs with the release in Link::signal: the source's earlier puts.
      seen_ += core.acquire(at<uint64_t>(counters_, board_.word(source, signal_))) - start_;
    }
    return seen_ >= count_ ? Step::kDone : Step::kBlocked;
  }

  [[nodiscard]] TW_FN uint64_t seen() const { return seen_; }

 private:
  TW_GLOBAL void* counters_;
  SignalBoard board_;
  Range sources_;
  uint32_t signal_;
  uint64_t start_;
  uint64_t count_;
  uint64_t seen_ = 0;
};

}  // namespace tilewire::kernels
