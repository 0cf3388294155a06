// The first half of any dispatch, after which every rank knows the place of every row.
//
//   1. Each core counts its tokens' routes by expert.
//   2. An exchange carries each rank's counts, and the block in which it offers to receive.
//   3. Each core derives its rows' places from all the counts.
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
  uint32_t tokens;
  uint16_t relays;
  uint16_t has_weights;
};

// What a core remembers of each rank.
struct DispatchPeer {
  TW_GLOBAL char* rows;
  uint64_t behind;  // the offset of the first line after its rows
  uint64_t needed_bytes;
  uint32_t row_count;
  uint32_t tokens;
  bool relays;
  bool has_weights;
  bool fits;
};

// Where dispatch keeps things in each core's scratch, and in a workspace that the cores share.
struct DispatchLayout {
  TW_FN DispatchLayout(const DispatchArgs& args, uint32_t ranks) {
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

  Packer scratch;  // which another layout may go on with
  size_t notice, totals, cursors, peers, targets;
  size_t scratch_bytes;
  size_t bad_route;
  size_t shared_bytes;  // for each core
};

template <class Link>
class Placement {
 public:
  template <class Core>
  TW_FN Placement(Core& core, const Link& link, const DispatchArgs& args, TW_GLOBAL void* shared)
      : args_(args), layout_(args, link.size()), shared_(shared), exchange_(core, link) {}

  [[nodiscard]] TW_FN const Link& link() const { return exchange_.link(); }
  [[nodiscard]] TW_FN Exchange<Link>& exchange() { return exchange_; }
  [[nodiscard]] TW_FN const Exchange<Link>& exchange() const { return exchange_; }

  // Steps 1 and 2. They are done when all counts have come, or the ranks have disagreed().
  template <class Core>
  TW_FN Step announce(Core& core) {
    if (!counted_) count(core);
    counted_ = true;
    if (!exchange_.advance(core, [&] { return compose(core); })) return Step::kBlocked;
    if (!exchange_.agreed(core, args_.signature)) return Step::kDone;
    absorb(core);
    return announced_ == args_.layer.experts ? Step::kDone : Step::kAdvanced;
  }

  [[nodiscard]] TW_FN bool disagreed() const { return announced_ != args_.layer.experts; }

  // Lasts until the next exchange.
  template <class Core>
  [[nodiscard]] TW_FN DispatchNotice notice_of(Core& core, uint32_t rank) const {
    return core.load(exchange_.template body<DispatchNotice>(core, rank));
  }

  // Points each cursor at this core's first row for that expert. Each rank needs room for its rows
  // and `extra(lane, rank)` bytes behind them. False if any offer is too small.
  template <class Core, class Extra>
  TW_FN bool place(Core& core, Extra extra) {
    const auto* totals = at<uint32_t>(core.scratch(), layout_.totals);
    auto* cursors = at<uint32_t>(core.scratch(), layout_.cursors);
    TW_GLOBAL DispatchPeer* known = peers(core);
    each(core, link().size(), [&](auto& lane, uint32_t rank) {
      const DispatchNotice notice = notice_of(lane, rank);
      const Range experts = positions_on(lane, rank);
      const uint32_t rows =
          lane.scan(cursors + experts.begin, totals + experts.begin, experts.end - experts.begin);
      const size_t rows_bytes = round_up(rows * args_.layer.row_bytes(), kLineBytes);
      const size_t needed = rows_bytes + extra(lane, rank);
      lane.store(known + rank, DispatchPeer{link().direct(rank, notice.offer.offset),
                                            notice.offer.offset + rows_bytes, needed, rows,
                                            notice.tokens, notice.relays != 0,
                                            notice.has_weights != 0, needed <= notice.offer.bytes});
    });
    return !any(core, link().size(),
                [&](auto& lane, uint32_t rank) { return !lane.load(known + rank).fits; });
  }

  // The rest follows place().

  template <class Core>
  [[nodiscard]] TW_FN TW_GLOBAL DispatchPeer* peers(Core& core) const {
    return at<DispatchPeer>(core.scratch(), layout_.peers);
  }

  // Gives the routes of this core's share of the tokens their rows, and keeps their weights.
  template <class Core>
  TW_FN void number(Core& core) {
    const Range tokens = share(core, {0, args_.tokens});
    if (tokens.begin == tokens.end) return;
    TW_GLOBAL Route* routes = args_.routes + (size_t{tokens.begin} * args_.layer.top_k);
    const size_t length = size_t{tokens.end - tokens.begin} * args_.layer.top_k;
    core.number(routes, length, at<uint32_t>(core.scratch(), layout_.cursors));
    core.invalidate(routes, length * sizeof(Route));
    if (args_.weights.rows != 0) core.widen(args_.weights, tokens, args_.kept_weights);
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

  // Copies a token's row to the place of each of its `routes` for which `wanted(lane, route)`
  // holds. Returns whether there was any.
  template <class Core, class Wanted>
  TW_FN bool fan_out(Core& core, const TW_GLOBAL char* row, const TW_GLOBAL Route* routes,
                     Wanted wanted) {
    auto* targets = at<TW_GLOBAL void*>(core.scratch(), layout_.targets);
    const size_t row_bytes = args_.layer.row_bytes();
    const TW_GLOBAL DispatchPeer* known = peers(core);
    const uint32_t count =
        collect(core, args_.layer.top_k, targets, [&](auto& lane, uint32_t slot, auto& to) {
          const Route route = lane.load(routes + slot);
          if (!wanted(lane, route)) return false;
          to = lane.load(&known[route.rank].rows) + (route.row * row_bytes);
          return true;
        });
    core.fan_out(targets, count, row, row_bytes);
    return count != 0;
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

 private:
  // More experts than this take several exchanges.
  static constexpr uint32_t kCountsPerNotice =
      (control::kBodyBytes - sizeof(DispatchNotice)) / sizeof(uint32_t);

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
    core.store(notice,
               DispatchNotice{args_.offer, args_.tokens, args_.relay, args_.weights.rows != 0});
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

  template <class Core>
  [[nodiscard]] TW_FN Range positions_on(Core& core, uint32_t rank) const {
    return {core.load(args_.layer.first_position + rank),
            core.load(args_.layer.first_position + rank + 1)};
  }

  const DispatchArgs& args_;
  DispatchLayout layout_;
  TW_GLOBAL void* shared_;
  Exchange<Link> exchange_;
  uint32_t announced_ = 0;  // experts whose counts have been exchanged
  uint32_t bad_route_ = kNoBadRoute;
  bool counted_ = false;
};

}  // namespace tilewire::kernels
