// Dispatch on one host: every token's row goes straight from the caller's array to its final place.
//
//   1. The ranks count, announce and place their rows: see placement.hpp.
//   2. Each core writes its rows to their places.
//   3. An exchange says that the rows have landed.
//
// Each row is read once and written once for each of its experts. Where moving a row to a peer
// costs far more than copying it there, a rank may *relay* instead: in step 2 it puts its whole
// batch into a lane behind each peer's rows, and after step 3 each peer copies out the rows that
// are its own.
#pragma once

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/exchange.hpp"
#include "tilewire/kernels/lanes.hpp"
#include "tilewire/kernels/placement.hpp"
#include "tilewire/kernels/routes.hpp"

namespace tilewire::kernels {

template <class Link>
class Dispatch {
 public:
  using Args = DispatchArgs;
  using Layout = DispatchLayout;

  template <class Core>
  TW_FN Dispatch(Core& core, const Link& link, const Args& args, TW_GLOBAL void* shared)
      : args_(args), placement_(core, link, args, shared) {}

  template <class Core>
  TW_FN Step step(Core& core) {
    switch (phase_) {
      case Phase::kAnnounce:
        if (const Step step = placement_.announce(core); step != Step::kDone) return step;
        if (placement_.disagreed()) return placement_.finish(core, Outcome::kDisagreed);
        phase_ = Phase::kSend;
        return Step::kAdvanced;
      case Phase::kSend:
        if (!place(core)) return placement_.finish(core, Outcome::kNeedsRoom);
        placement_.number(core);
        send(core);
        if (core.index() == 0) placement_.publish_counts(core);
        phase_ = landed(core) ? Phase::kReceive : Phase::kLand;
        // A relay's own rows concern no peer, so they are copied while the notices travel.
        if (args_.relay) {
          fan_out(core, args_.x, args_.routes, share(core, {0, args_.tokens}), link().rank());
        }
        return Step::kAdvanced;
      case Phase::kLand:
        if (!landed(core)) return Step::kBlocked;
        phase_ = Phase::kReceive;
        return Step::kAdvanced;
      case Phase::kReceive:
        if (any_relay_) fan_out_lanes(core);
        core.drain();
    }
    return placement_.finish(core, Outcome::kDone);
  }

  [[nodiscard]] TW_FN uint64_t sequence() const { return placement_.exchange().sequence(); }

 private:
  enum class Phase : uint8_t { kAnnounce, kSend, kLand, kReceive };

  [[nodiscard]] TW_FN const Link& link() const { return placement_.link(); }

  template <class Core>
  TW_FN bool landed(Core& core, Place place = TW_HERE) {
    return placement_.exchange().barrier(core, args_.signature, place);
  }

  // A lane holds the routes of a rank's tokens, then a row for each.
  [[nodiscard]] TW_FN size_t lane_row(size_t tokens, size_t token) const {
    return round_up(tokens * args_.layer.top_k * sizeof(Route), kLineBytes) +
           (token * args_.layer.row_bytes());
  }
  // `source` is a rank's DispatchNotice or DispatchPeer.
  template <class Source>
  [[nodiscard]] TW_FN size_t lane_bytes(const Source& source) const {
    return source.relays ? round_up(lane_row(source.tokens, source.tokens), kLineBytes) : 0;
  }

  // A rank has a lane for each other rank, in order.
  template <class Core>
  TW_FN bool place(Core& core) {
    any_relay_ = any(core, link().size(), [&](auto& lane, uint32_t rank) {
      return placement_.notice_of(lane, rank).relays != 0;
    });
    size_t all_lanes = 0;
    for (uint32_t rank = 0; any_relay_ && rank < link().size(); ++rank) {
      all_lanes += lane_bytes(placement_.notice_of(core, rank));
    }
    return placement_.place(core, [&](auto& lane, uint32_t rank) {
      return any_relay_ ? all_lanes - lane_bytes(placement_.notice_of(lane, rank)) : 0;
    });
  }

  // Copies the rows `tokens` of a batch to their places on `rank` (kNoRank: on every rank).
  template <class Core>
  TW_FN void fan_out(Core& core, Rows x, const TW_GLOBAL Route* routes, Range tokens,
                     uint32_t rank) {
    const auto wanted = [rank](auto& /*lane*/, Route route) {
      return route.rank != kNoRank && (rank == kNoRank || route.rank == rank);
    };
    for (uint32_t token = tokens.begin; token < tokens.end; ++token) {
      placement_.fan_out(core, x.row(token), routes + (size_t{token} * args_.layer.top_k), wanted);
    }
  }

  // Writes all that the peers wait for.
  template <class Core>
  TW_FN void send(Core& core) {
    const Range tokens = share(core, {0, args_.tokens});
    if (tokens.begin == tokens.end) return;
    if (!args_.relay) {
      fan_out(core, args_.x, args_.routes, tokens, kNoRank);
      return;
    }
    const uint32_t self = link().rank();
    const TW_GLOBAL DispatchPeer* known = placement_.peers(core);
    size_t earlier_lanes = 0;
    for (uint32_t rank = 0; rank < self; ++rank)
      earlier_lanes += lane_bytes(core.load(known + rank));
    const size_t first = size_t{tokens.begin} * args_.layer.top_k;
    const size_t length = size_t{tokens.end - tokens.begin} * args_.layer.top_k;
    // As few puts as the rows allow, because each waits for its last line.
    const size_t row_bytes = args_.layer.row_bytes();
    const uint32_t run =
        args_.x.stride == static_cast<int64_t>(row_bytes) ? tokens.end - tokens.begin : 1;
    for (uint32_t hop = 1; hop < link().size(); ++hop) {
      const uint32_t peer = (self + hop) % link().size();
      const DispatchPeer target = core.load(known + peer);
      const size_t lane = target.behind + earlier_lanes - (peer < self ? lane_bytes(target) : 0);
      link().put(core, peer, lane + (first * sizeof(Route)), args_.routes + first,
                 length * sizeof(Route));
      for (uint32_t token = tokens.begin; token < tokens.end; token += run) {
        link().put(core, peer, lane + lane_row(args_.tokens, token), args_.x.row(token),
                   run * row_bytes);
      }
    }
  }

  template <class Core>
  TW_FN void fan_out_lanes(Core& core) {
    const uint32_t self = link().rank();
    const TW_GLOBAL DispatchPeer* known = placement_.peers(core);
    TW_GLOBAL char* lane = link().direct(self, core.load(known + self).behind);
    for (uint32_t rank = 0; rank < link().size(); ++rank) {
      const DispatchPeer source = core.load(known + rank);
      if (rank == self || lane_bytes(source) == 0) continue;
      core.invalidate(lane, lane_row(source.tokens, 0));
      const Rows x{lane + lane_row(source.tokens, 0),
                   static_cast<int64_t>(args_.layer.row_bytes())};
      fan_out(core, x, at<Route>(lane, 0), share(core, {0, source.tokens}), self);
      lane += lane_bytes(source);
    }
  }

  const Args& args_;
  Placement<Link> placement_;
  Phase phase_ = Phase::kAnnounce;
  bool any_relay_ = false;
};

}  // namespace tilewire::kernels
