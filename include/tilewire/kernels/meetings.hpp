// Barriers that stay within a host, for streaming kernels.
#pragma once

#include "tilewire/kernels/control.hpp"
#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/routes.hpp"
#include "tilewire/kernels/staging.hpp"

namespace tilewire::kernels {

template <class Core, class Link>
TW_FN void signal_and_wake(Core& core, const Link& link, uint32_t rank, size_t offset,
                           uint64_t value) {
  link.signal(core, rank, offset, value);
  link.wake(core, Range{rank, rank + 1});
}

// For the message of a timeout.
template <class Core, class Link>
TW_FN void note_awaited(Core& core, const Link& link, uint32_t rank) {
  if (core.index() == 0 && rank != kNoRank)
    link.mark(core, link.rank(), control::kAwaited, rank + 1);
}

// Whose cores meet.
enum class Circle : uint8_t { kRank, kHost };

class Meetings {
 public:
  TW_FN explicit Meetings(const StagingView& staging) : staging_(staging) {}

  // Begins or continues a barrier over all cores of this rank, or of all ranks of its host. They
  // must all make the same meetings in a call, whose latest exchange is `sequence`.
  template <class Core, class Link>
  [[nodiscard]] TW_FN bool meet(Core& core, const Link& link, uint64_t sequence, Circle circle,
                                Place place = TW_HERE) {
    const Hosts& hosts = staging_.hosts;
    const uint32_t self = link.rank();
    const Range members = circle == Circle::kHost
                              ? hosts.positions(hosts.host_of[self])
                              : Range{hosts.position_of[self], hosts.position_of[self] + 1};
    const uint64_t tag = staging_.tag(sequence, held_);
    if (phase_ == Phase::kIdle) {
      core.drain();
      core.arrive();
      phase_ = core.index() == 0 ? Phase::kGathering : Phase::kWaiting;
    }
    if (phase_ == Phase::kGathering) {
      if (!core.all_arrived()) return false;
      for (uint32_t position = members.begin; position < members.end; ++position) {
        const uint32_t rank = hosts.rank_at[position];
        signal_and_wake(core, link, rank, Staging(staging_, rank).meeting(self), tag);
      }
      phase_ = Phase::kWaiting;
    }
    const Staging own(staging_, self);
    for (uint32_t position = members.begin; position < members.end; ++position) {
      const uint32_t rank = hosts.rank_at[position];
      // Pairs with the signal above: all that the member's cores did before they arrived.
      if (core.reached(link.template direct<uint64_t>(self, own.meeting(rank)), tag, place))
        continue;
      note_awaited(core, link, rank);
      return false;
    }
    phase_ = Phase::kIdle;
    ++held_;
    return true;
  }

 private:
  enum class Phase : uint8_t { kIdle, kGathering, kWaiting };

  const StagingView& staging_;
  uint32_t held_ = 0;
  Phase phase_ = Phase::kIdle;
};

}  // namespace tilewire::kernels
