// Dispatch: every token's row goes straight from the caller's array to its final place.
//
//   1. Each core counts its tokens' routes by expert.
//   2. An exchange carries each rank's counts, and the block in which it offers to receive.
//   3. Each core derives every row's place from all the counts, and writes its rows there.
//   4. An exchange says that the rows have landed.
//
// Each row is read once and written once for each of its experts. Where moving a row to a peer
// costs far more than copying it there, a rank may *relay* instead: in step 3 it puts its whole
// batch into a lane behind each peer's rows, and after step 4 each peer copies out the rows that
// are its own.
#pragma once

#include "tilewire/kernels/control.hpp"
#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/exchange.hpp"
#include "tilewire/kernels/lanes.hpp"
#include "tilewire/kernels/routes.hpp"
#include "tilewire/kernels/serial_ops.hpp"

namespace tilewire::kernels {

struct DispatchReport {
  Outcome outcome;
  uint32_t rows;          // that this rank received
  uint32_t bad_route;     // if this rank refused: the first whose id is out of range
  uint64_t needed_bytes;  // for this rank's offer
  int64_t bad_id;
};

struct DispatchArgs {
  Layer layer;
  uint64_t signature;
  uint32_t tokens;
  Rows x;
  tw_matrix ids;
  tw_matrix weights;  // with no rows if there are none
  Offer offer;
  bool relay;  // each rank's own choice

  TW_GLOBAL Route* routes;        // out: [tokens, top_k]
  TW_GLOBAL float* kept_weights;  // out: [tokens, top_k]
  TW_GLOBAL int64_t* counts;      // out: [local experts]
  TW_GLOBAL DispatchReport* report;
};

// What a rank tells the others, ahead of its counts.
struct DispatchNotice {
  Offer offer;
  uint64_t relayed_tokens;  // all of its tokens, or 0
};

// What a core remembers of each rank.
struct DispatchPeer {
  TW_GLOBAL char* rows;
  uint64_t lane;  // where, in that rank's arena, this rank relays to it
  uint64_t needed_bytes;
  uint32_t row_count;
  uint32_t relayed_tokens;
  bool fits;
};

// Where dispatch keeps things in each core's scratch, and in a workspace that the cores share.
struct DispatchLayout {
  TW_FN DispatchLayout(const DispatchArgs& args, uint32_t ranks) {
    Packer scratch;
    notice = scratch.place<char>(control::kBodyBytes);
    totals = scratch.place<uint32_t>(args.layer.experts);
    cursors = scratch.place<uint32_t>(args.layer.experts);
    peers = scratch.place<DispatchPeer>(ranks);
    targets = scratch.place<TW_GLOBAL void*>(args.layer.top_k);
    scratch_bytes = scratch.bytes();
    Packer shared;
    shared.place<uint32_t>(args.layer.experts);  // a core's counts
    bad_route = shared.place<uint32_t>(1);
    shared_bytes = shared.bytes();
  }

  size_t notice, totals, cursors, peers, targets;
  size_t scratch_bytes;
  size_t bad_route;
  size_t shared_bytes;  // for each core
};

template <class Link>
class Dispatch {
 public:
  using Args = DispatchArgs;
  using Layout = DispatchLayout;

  template <class Core>
  TW_FN Dispatch(Core& core, const Link& link, const Args& args, TW_GLOBAL void* shared)
      : args_(args), layout_(args, link.size()), shared_(shared), exchange_(core, link) {}

  template <class Core>
  TW_FN Step step(Core& core) {
    switch (phase_) {
      case Phase::kCount:
        count(core);
        phase_ = Phase::kAnnounce;
        [[fallthrough]];
      case Phase::kAnnounce:
        if (!exchange_.advance(core, [&] { return compose(core); })) return Step::kBlocked;
        if (!exchange_.agreed(core, args_.signature)) return finish(core, Outcome::kDisagreed);
        absorb(core);
        if (announced_ == args_.layer.experts) phase_ = Phase::kSend;
        return Step::kAdvanced;
      case Phase::kSend:
        if (!place(core)) return finish(core, Outcome::kNeedsRoom);
        send(core);
        if (core.index() == 0) publish_counts(core);
        phase_ = exchange_.barrier(core, args_.signature) ? Phase::kReceive : Phase::kLand;
        // A relay's own rows concern no peer, so they are copied while the notices travel.
        if (args_.relay) {
          fan_out(core, args_.x, args_.routes, share(core, {0, args_.tokens}), link().rank());
        }
        return Step::kAdvanced;
      case Phase::kLand:
        if (!exchange_.barrier(core, args_.signature)) return Step::kBlocked;
        phase_ = Phase::kReceive;
        return Step::kAdvanced;
      case Phase::kReceive:
        if (any_relay_) fan_out_lanes(core);
        core.drain();
    }
    return finish(core, Outcome::kDone);
  }

  [[nodiscard]] TW_FN uint64_t sequence() const { return exchange_.sequence(); }

 private:
  enum class Phase : uint8_t { kCount, kAnnounce, kSend, kLand, kReceive };

  // More experts than this take several exchanges.
  static constexpr uint32_t kCountsPerNotice =
      (control::kBodyBytes - sizeof(DispatchNotice)) / sizeof(uint32_t);

  [[nodiscard]] TW_FN const Link& link() const { return exchange_.link(); }

  [[nodiscard]] TW_FN uint32_t counts_in_notice() const {
    return smaller(args_.layer.experts - announced_, uint32_t{kCountsPerNotice});
  }

  [[nodiscard]] TW_FN TW_GLOBAL uint32_t* counts_of(uint32_t core_index) const {
    return at<uint32_t>(shared_, core_index * layout_.shared_bytes);
  }

  // The counts that the cores before `core_index` have for the current notice.
  [[nodiscard]] TW_FN CountRows counts_below(uint32_t core_index) const {
    return {counts_of(0) + announced_, layout_.shared_bytes, core_index};
  }

  [[nodiscard]] TW_FN TW_GLOBAL uint32_t* bad_route_of(uint32_t core_index) const {
    return at<uint32_t>(counts_of(core_index), layout_.bad_route);
  }

  template <class Core>
  TW_FN void count(Core& core) {
    const Range tokens = share(core, {0, args_.tokens});
    TW_GLOBAL uint32_t* counts = counts_of(core.index());
    TW_GLOBAL uint32_t* bad_route = bad_route_of(core.index());
    core.zero(counts, args_.layer.experts);
    core.store(bad_route, core.tally(args_.ids, tokens, args_.layer, args_.routes, counts));
    core.write_back(bad_route, sizeof(uint32_t));
  }

  template <class Core>
  TW_FN Notice compose(Core& core) {
    const uint32_t length = counts_in_notice();
    auto* notice = at<DispatchNotice>(core.scratch(), layout_.notice);
    auto* counts = at<uint32_t>(notice, sizeof(DispatchNotice));
    core.store(notice, DispatchNotice{args_.offer, args_.relay ? args_.tokens : 0});
    core.zero(counts, length);
    add_rows(core, counts, counts_below(core.count()), length);
    const uint32_t refuser = first_that(core, {0, core.count()}, [&](auto& lane, uint32_t other) {
      lane.invalidate(bad_route_of(other), sizeof(uint32_t));
      return lane.load(bad_route_of(other)) != kNoBadRoute;
    });
    finish_adding(core);
    if (refuser != core.count()) bad_route_ = core.load(bad_route_of(refuser));
    return {bad_route_ == kNoBadRoute ? args_.signature : kRefusal, notice,
            sizeof(DispatchNotice) + (length * sizeof(uint32_t))};
  }

  // Totals each expert's rows, and counts those that come before this core's: from lower ranks,
  // and from lower cores of this rank.
  template <class Core>
  TW_FN void absorb(Core& core) {
    const uint32_t length = counts_in_notice();
    auto* totals = at<uint32_t>(core.scratch(), layout_.totals) + announced_;
    auto* cursors = at<uint32_t>(core.scratch(), layout_.cursors) + announced_;
    core.zero(totals, length);
    core.zero(cursors, length);
    add_rows(core, totals, exchange_.counts({0, link().size()}, sizeof(DispatchNotice)), length);
    add_rows(core, cursors, exchange_.counts({0, link().rank()}, sizeof(DispatchNotice)), length);
    add_rows(core, cursors, counts_below(core.index()), length);
    finish_adding(core);
    announced_ += length;
  }

  // A lane holds the routes of a rank's tokens, then a row for each.
  [[nodiscard]] TW_FN size_t lane_row(size_t tokens, size_t token) const {
    return round_up(tokens * args_.layer.top_k * sizeof(Route), kLineBytes) +
           (token * args_.layer.row_bytes());
  }
  [[nodiscard]] TW_FN size_t lane_bytes(size_t tokens) const {
    return round_up(lane_row(tokens, tokens), kLineBytes);
  }

  template <class Core>
  [[nodiscard]] TW_FN TW_GLOBAL DispatchPeer* peers(Core& core) const {
    return at<DispatchPeer>(core.scratch(), layout_.peers);
  }

  template <class Core>
  [[nodiscard]] TW_FN DispatchNotice notice_of(Core& core, uint32_t rank) const {
    return core.load(exchange_.template body<DispatchNotice>(core, rank));
  }

  // Points each cursor at this core's first row for that expert. False if any offer is too small.
  template <class Core>
  TW_FN bool place(Core& core) {
    const uint32_t self = link().rank();
    any_relay_ = any(core, link().size(), [&](auto& lane, uint32_t rank) {
      return notice_of(lane, rank).relayed_tokens != 0;
    });
    size_t all_lanes = 0;
    size_t earlier_lanes = 0;
    for (uint32_t rank = 0; any_relay_ && rank < link().size(); ++rank) {
      if (rank == self) earlier_lanes = all_lanes;
      all_lanes += lane_bytes(notice_of(core, rank).relayed_tokens);
    }
    const auto* totals = at<uint32_t>(core.scratch(), layout_.totals);
    auto* cursors = at<uint32_t>(core.scratch(), layout_.cursors);
    TW_GLOBAL DispatchPeer* known = peers(core);
    each(core, link().size(), [&](auto& lane, uint32_t rank) {
      const DispatchNotice notice = notice_of(lane, rank);
      const Range experts = positions_on(lane, rank);
      const uint32_t rows =
          lane.scan(cursors + experts.begin, totals + experts.begin, experts.end - experts.begin);
      const size_t rows_bytes = round_up(rows * args_.layer.row_bytes(), kLineBytes);
      const size_t own_lane = lane_bytes(notice.relayed_tokens);  // which it does not have
      const size_t needed = rows_bytes + all_lanes - own_lane;
      const size_t lanes = notice.offer.offset + rows_bytes;
      const size_t before_mine = rank < self ? earlier_lanes - own_lane : earlier_lanes;
      lane.store(known + rank, DispatchPeer{link().direct(rank, notice.offer.offset),
                                            rank == self ? lanes : lanes + before_mine, needed,
                                            rows, static_cast<uint32_t>(notice.relayed_tokens),
                                            needed <= notice.offer.bytes});
    });
    return !any(core, link().size(),
                [&](auto& lane, uint32_t rank) { return !lane.load(known + rank).fits; });
  }

  template <class Core>
  [[nodiscard]] TW_FN Range positions_on(Core& core, uint32_t rank) const {
    return {core.load(args_.layer.first_position + rank),
            core.load(args_.layer.first_position + rank + 1)};
  }

  template <class Core>
  TW_FN void publish_counts(Core& core) {
    const Range experts = positions_on(core, link().rank());
    const auto* totals = at<uint32_t>(core.scratch(), layout_.totals) + experts.begin;
    each(core, experts.end - experts.begin, [&](auto& lane, uint32_t i) {
      lane.store(args_.counts + i, int64_t{lane.load(totals + i)});
    });
    core.write_back(args_.counts, (experts.end - experts.begin) * sizeof(int64_t));
  }

  // Copies the rows `tokens` of a batch to their places on `rank` (kNoRank: on every rank).
  template <class Core>
  TW_FN void fan_out(Core& core, Rows x, const TW_GLOBAL Route* routes, Range tokens,
                     uint32_t rank) {
    auto* targets = at<TW_GLOBAL void*>(core.scratch(), layout_.targets);
    const size_t row_bytes = args_.layer.row_bytes();
    const uint32_t top_k = args_.layer.top_k;
    const TW_GLOBAL DispatchPeer* known = peers(core);
    for (uint32_t token = tokens.begin; token < tokens.end; ++token) {
      const uint32_t count =
          collect(core, top_k, targets, [&](auto& lane, uint32_t slot, auto& to) {
            const Route route = lane.load(routes + (size_t{token} * top_k) + slot);
            if (route.rank == kNoRank || (rank != kNoRank && route.rank != rank)) return false;
            to = lane.load(&known[route.rank].rows) + (route.row * row_bytes);
            return true;
          });
      core.fan_out(targets, count, x.row(token), row_bytes);
    }
  }

  // Writes all that the peers wait for.
  template <class Core>
  TW_FN void send(Core& core) {
    const Range tokens = share(core, {0, args_.tokens});
    if (tokens.begin == tokens.end) return;
    const size_t first = size_t{tokens.begin} * args_.layer.top_k;
    const size_t length = size_t{tokens.end - tokens.begin} * args_.layer.top_k;
    core.number(args_.routes + first, length, at<uint32_t>(core.scratch(), layout_.cursors));
    core.invalidate(args_.routes + first, length * sizeof(Route));
    if (args_.weights.rows != 0) core.widen(args_.weights, tokens, args_.kept_weights);
    if (!args_.relay) {
      fan_out(core, args_.x, args_.routes, tokens, kNoRank);
      return;
    }
    // As few puts as the rows allow, because each waits for its last line.
    const size_t row_bytes = args_.layer.row_bytes();
    const uint32_t run =
        args_.x.stride == static_cast<int64_t>(row_bytes) ? tokens.end - tokens.begin : 1;
    for (uint32_t hop = 1; hop < link().size(); ++hop) {
      const uint32_t peer = (link().rank() + hop) % link().size();
      const size_t lane = core.load(peers(core) + peer).lane;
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
    TW_GLOBAL char* lane = link().direct(self, core.load(peers(core) + self).lane);
    for (uint32_t source = 0; source < link().size(); ++source) {
      const uint32_t all = core.load(peers(core) + source).relayed_tokens;
      if (source == self || all == 0) continue;
      core.invalidate(lane, lane_row(all, 0));
      const Rows x{lane + lane_row(all, 0), static_cast<int64_t>(args_.layer.row_bytes())};
      fan_out(core, x, at<Route>(lane, 0), share(core, {0, all}), self);
      lane += lane_bytes(all);
    }
  }

  template <class Core>
  TW_FN Step finish(Core& core, Outcome outcome) {
    if (core.index() != 0) return Step::kDone;
    DispatchReport report{outcome, 0, bad_route_, 0, 0};
    if (outcome != Outcome::kDisagreed) {
      const DispatchPeer self = core.load(peers(core) + link().rank());
      report.rows = self.row_count;
      report.needed_bytes = self.needed_bytes;
    } else if (bad_route_ != kNoBadRoute) {
      report.bad_id =
          read_id(args_.ids, bad_route_ / args_.layer.top_k, bad_route_ % args_.layer.top_k);
    }
    core.store(args_.report, report);
    core.write_back(args_.report, sizeof(DispatchReport));
    return Step::kDone;
  }

  const Args& args_;
  Layout layout_;
  TW_GLOBAL void* shared_;
  Exchange<Link> exchange_;
  Phase phase_ = Phase::kCount;
  uint32_t announced_ = 0;  // experts whose counts have been exchanged
  uint32_t bad_route_ = kNoBadRoute;
  bool any_relay_ = false;
};

}  // namespace tilewire::kernels
