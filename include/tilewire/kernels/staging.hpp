// The memory through which tokens stream between hosts. It outlives calls, and every rank knows
// where every other's lies, so nobody has to ask before sending. Its size depends on no batch.
#pragma once

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/hosts.hpp"

namespace tilewire::kernels {

// Equal on all ranks.
struct StagingView {
  Hosts hosts;
  const TW_GLOBAL uint64_t* offsets;  // [ranks]: in each rank's arena
  uint64_t born;                      // The last exchange before it was zeroed.
  size_t slot_bytes;                  // a multiple of kAlignment
  uint32_t depth;                     // slots in a lane

  static constexpr size_t kAlignment = 512;
  static constexpr uint32_t kStepBits = 24;

  // What a word holds after a `step`, such as a chunk, of the call whose exchange is `sequence`.
  // Tags only grow, so no word is ever cleared.
  [[nodiscard]] TW_FN uint64_t tag(uint64_t sequence, uint32_t step) const {
    return ((sequence - born) << kStepBits) + step + 1;
  }
};

// A ring of slots. Chunk c of a stream passes through slot c mod depth. Offsets are in an arena.
struct StagingLane {
  size_t words;
  size_t data;
};

// One stream's way from rank to rank.
struct Pipe {
  uint32_t source;
  uint32_t target;
  bool direct;      // The source writes `in` itself, and has no `out`.
  StagingLane out;  // on the source
  StagingLane in;   // on the target
  size_t credits;   // on the source: a line for each slot
};

// One rank's staging: its control words, which must start as zeros, and then its slots.
//
//   for each other host   two lanes for returning sums, used in turn, and one for leaving tokens
//   for each guest        one lane: its tokens come in, and later its sums leave
//   for each client       a lane for each neighbour, in case that one's output is private
class Staging {
 public:
  // A slot's words: a line from whoever fills it, and one from whoever sends it on.
  static constexpr size_t kFilled = 0;
  static constexpr size_t kLength = sizeof(uint64_t);
  static constexpr size_t kTaken = kLineBytes;
  static constexpr size_t kSlotWordBytes = 2 * kLineBytes;

  TW_FN Staging(const StagingView& view, uint32_t rank, size_t offset)
      : view_(view),
        rank_(rank),
        host_(view.hosts.host_of[rank]),
        members_(view.hosts.members(host_)),
        clients_(view.hosts.clients(rank)),
        offset_(offset) {}
  TW_FN Staging(const StagingView& view, uint32_t rank) : Staging(view, rank, view.offsets[rank]) {}

  [[nodiscard]] TW_FN size_t bytes() const { return lane(lanes()).data - offset_; }

  // Where `neighbour`, which may be the rank itself, says that it has come to a meeting.
  [[nodiscard]] TW_FN size_t meeting(uint32_t neighbour) const {
    return offset_ + (seat(neighbour) * kLineBytes);
  }

  // The lane for this rank's tokens on their way to `host`. In a combine it is spare.
  [[nodiscard]] TW_FN StagingLane departures(uint32_t host) const { return of_host(host, 2); }

  // The tokens of `owner`, to its agent on another `host`.
  TW_FN static Pipe tokens_to(const StagingView& view, uint32_t owner, uint32_t host) {
    const Staging source(view, owner);
    const Staging target(view, view.hosts.agent(owner, host));
    return {owner,
            target.rank_,
            false,
            source.departures(host),
            target.of_guest(owner),
            source.credits(view.hosts.ranks() + host)};
  }

  // What that agent returns, in exchange number `sequence`.
  TW_FN static Pipe sums_from(const StagingView& view, uint32_t owner, uint32_t host,
                              uint64_t sequence) {
    const Staging source(view, view.hosts.agent(owner, host));
    return {source.rank_,
            owner,
            false,
            source.of_guest(owner),
            Staging(view, owner).of_host(host, sequence & 1),
            source.credits(owner)};
  }

  // What `rank` has for `owner`, to the agent on its own host.
  TW_FN static Pipe share_of(const StagingView& view, uint32_t owner, uint32_t rank) {
    const Staging source(view, rank);
    const Staging target(view, view.hosts.agent(owner, source.host_));
    return {rank, target.rank_, true, {}, target.of_neighbour(owner, rank), source.credits(owner)};
  }

 private:
  static constexpr uint32_t kLanesPerHost = 3;

  // The place of `index` in a list that leaves out `own`.
  TW_FN static uint32_t without(uint32_t own, uint32_t index) {
    return index > own ? index - 1 : index;
  }

  [[nodiscard]] TW_FN uint32_t seat(uint32_t neighbour) const {
    return view_.hosts.position_of[neighbour] - view_.hosts.first[host_];
  }
  [[nodiscard]] TW_FN uint32_t client(uint32_t owner) const {
    return view_.hosts.client_index(owner, host_);
  }

  [[nodiscard]] TW_FN uint32_t host_lanes() const {
    return kLanesPerHost * (view_.hosts.count - 1);
  }
  [[nodiscard]] TW_FN uint32_t lanes() const { return host_lanes() + (clients_ * members_) - 1; }

  [[nodiscard]] TW_FN StagingLane of_host(uint32_t host, uint32_t which) const {
    return lane((kLanesPerHost * without(host_, host)) + which);
  }
  [[nodiscard]] TW_FN StagingLane of_guest(uint32_t owner) const {
    return lane(host_lanes() + without(client(rank_), client(owner)));
  }
  [[nodiscard]] TW_FN StagingLane of_neighbour(uint32_t owner, uint32_t neighbour) const {
    return lane(host_lanes() + (clients_ - 1) + (client(owner) * (members_ - 1)) +
                without(seat(rank_), seat(neighbour)));
  }

  // A rank is the source of one stream for each owner in a combine, and for each host in a
  // dispatch. They share no credits, so that each word keeps one writer.
  [[nodiscard]] TW_FN size_t credits(uint32_t stream) const {
    return offset_ + ((members_ + (size_t{stream} * view_.depth)) * kLineBytes);
  }

  [[nodiscard]] TW_FN StagingLane lane(uint32_t index) const {
    const size_t words = credits(view_.hosts.ranks() + view_.hosts.count);
    const size_t lane_words = view_.depth * kSlotWordBytes;
    const size_t data = round_up(words + (lanes() * lane_words), StagingView::kAlignment);
    return {words + (index * lane_words), data + (size_t{index} * view_.depth * view_.slot_bytes)};
  }

  const StagingView& view_;
  uint32_t rank_;
  uint32_t host_;
  uint32_t members_;
  uint32_t clients_;
  size_t offset_;
};

}  // namespace tilewire::kernels
