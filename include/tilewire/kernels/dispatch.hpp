// Dispatch: every token's row goes straight from the caller's array to its final place.
//
//   1. Each core counts its tokens' routes by expert.
//   2. An exchange carries each rank's counts, and the block in which it offers to receive.
//   3. Each core derives every row's place from all the counts, and writes its rows there.
//   4. An exchange says that the rows have landed.
//
// Each row is read once and written once for each of its experts. Where moving a row to a peer
// costs far more than copying it there, a rank may *relay* instead: a token with several experts on
// one peer crosses once, into a lane behind that peer's rows, and the peer fans it out after
// step 4.
#pragma once

#include "tilewire/kernels/control.hpp"
#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/exchange.hpp"
#include "tilewire/kernels/routes.hpp"
#include "tilewire/kernels/serial_ops.hpp"

namespace tilewire::kernels {

struct DispatchReport {
  Outcome outcome;
  uint32_t rows;          // that this rank received
  uint32_t bad_route;     // if this rank refused: the first whose id is out of range
  uint64_t needed_bytes;  // for this rank's offer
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
  uint32_t relayed_tokens;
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
    // A core's counts, then its first bad route.
    shared_bytes = round_up((args.layer.experts + 1) * sizeof(uint32_t), kLineBytes);
  }

  size_t notice, totals, cursors, peers, targets;
  size_t scratch_bytes;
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
        phase_ = Phase::kLand;
        [[fallthrough]];
      case Phase::kLand:
        if (!exchange_.barrier(core, args_.signature)) return Step::kBlocked;
        phase_ = Phase::kFanOut;
        return Step::kAdvanced;
      case Phase::kFanOut:
        fan_out_relayed(core);
    }
    return finish(core, Outcome::kDone);
  }

 private:
  enum class Phase : uint8_t { kCount, kAnnounce, kSend, kLand, kFanOut };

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

  template <class Core>
  TW_FN void count(Core& core) {
    const uint32_t experts = args_.layer.experts;
    const Range tokens = share(core, {0, args_.tokens});
    TW_GLOBAL uint32_t* counts = counts_of(core.index());
    core.zero(counts, experts);
    core.store(counts + experts, core.tally(args_.ids, tokens, args_.layer, args_.routes, counts));
    core.write_back(counts, layout_.shared_bytes);
  }

  template <class Core>
  TW_FN Notice compose(Core& core) {
    const uint32_t length = counts_in_notice();
    auto* notice = at<DispatchNotice>(core.scratch(), layout_.notice);
    auto* counts = at<uint32_t>(notice, sizeof(DispatchNotice));
    core.store(notice, DispatchNotice{args_.offer, args_.relay ? args_.tokens : 0});
    core.zero(counts, length);
    for (uint32_t other = 0; other < core.count(); ++other) {
      core.invalidate(counts_of(other), layout_.shared_bytes);
      core.add(counts, counts_of(other) + announced_, length);
      report_.bad_route =
          smaller(report_.bad_route, core.load(counts_of(other) + args_.layer.experts));
    }
    return {report_.bad_route == kNoBadRoute ? args_.signature : kRefusal, notice,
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
    for (uint32_t source = 0; source < link().size(); ++source) {
      const auto* notice = exchange_.template body<DispatchNotice>(
          core, source, sizeof(DispatchNotice) + (length * sizeof(uint32_t)));
      if (source == link().rank() && source != 0) core.add(cursors, totals, length);
      core.add(totals, reinterpret_cast<const TW_GLOBAL uint32_t*>(notice + 1), length);
    }
    for (uint32_t other = 0; other < core.index(); ++other) {
      core.invalidate(counts_of(other), layout_.shared_bytes);
      core.add(cursors, counts_of(other) + announced_, length);
    }
    announced_ += length;
  }

  // A lane holds the routes of a rank's tokens, then a row for each.
  [[nodiscard]] TW_FN size_t lane_row(size_t tokens, size_t token) const {
    return round_up(tokens * args_.layer.top_k * sizeof(Route), kLineBytes) +
           (token * round_up(args_.layer.row_bytes(), kLineBytes));
  }
  [[nodiscard]] TW_FN size_t lane_bytes(size_t tokens) const { return lane_row(tokens, tokens); }

  template <class Core>
  [[nodiscard]] TW_FN TW_GLOBAL DispatchPeer* peers(Core& core) const {
    return at<DispatchPeer>(core.scratch(), layout_.peers);
  }

  // Points each cursor at this core's first row for that expert. False if any offer is too small.
  template <class Core>
  TW_FN bool place(Core& core) {
    const uint32_t self = link().rank();
    size_t all_lanes = 0;
    size_t earlier_lanes = 0;
    for (uint32_t rank = 0; rank < link().size(); ++rank) {
      if (rank == self) earlier_lanes = all_lanes;
      all_lanes +=
          lane_bytes(core.load(exchange_.template body<DispatchNotice>(core, rank)).relayed_tokens);
    }
    const auto* totals = at<uint32_t>(core.scratch(), layout_.totals);
    auto* cursors = at<uint32_t>(core.scratch(), layout_.cursors);
    bool fits = true;
    for (uint32_t rank = 0; rank < link().size(); ++rank) {
      const uint32_t first = core.load(args_.layer.first_position + rank);
      const uint32_t length = core.load(args_.layer.first_position + rank + 1) - first;
      const uint32_t rows = core.scan(cursors + first, totals + first, length);
      const DispatchNotice notice = core.load(exchange_.template body<DispatchNotice>(core, rank));
      const size_t rows_bytes = round_up(rows * args_.layer.row_bytes(), kLineBytes);
      const size_t own_lane = lane_bytes(notice.relayed_tokens);  // which it does not have
      const size_t needed = rows_bytes + all_lanes - own_lane;
      fits = fits && needed <= notice.offer.bytes;
      const size_t lanes = notice.offer.offset + rows_bytes;
      core.store(
          peers(core) + rank,
          DispatchPeer{link().direct(rank, notice.offer.offset),
                       rank == self ? lanes : lanes + earlier_lanes - (rank < self ? own_lane : 0),
                       static_cast<uint32_t>(notice.relayed_tokens)});
      if (rank != self || core.index() != 0) continue;
      report_.rows = rows;
      report_.needed_bytes = needed;
      for (uint32_t i = 0; i < length; ++i) {
        core.store(args_.counts + i, int64_t{core.load(totals + first + i)});
      }
      core.write_back(args_.counts, length * sizeof(int64_t));
    }
    return fits;
  }

  // Lists, from `targets` on, the places of a token's rows on `rank` (kNoRank: on every rank).
  template <class Core>
  TW_FN size_t list_rows(Core& core, const TW_GLOBAL Route* routes, uint32_t rank,
                         TW_GLOBAL void** targets) const {
    const size_t row_bytes = args_.layer.row_bytes();
    size_t count = 0;
    for (size_t slot = 0; slot < args_.layer.top_k; ++slot) {
      const Route route = core.load(routes + slot);
      if (route.rank == kNoRank || (rank != kNoRank && route.rank != rank)) continue;
      TW_GLOBAL void* target = core.load(peers(core) + route.rank).rows + (route.row * row_bytes);
      core.store(targets + count++, target);
    }
    return count;
  }

  // The same for every rank, but with one place in a peer's lane for several rows there.
  template <class Core>
  TW_FN size_t list_relays(Core& core, const TW_GLOBAL Route* routes, uint32_t token,
                           TW_GLOBAL void** targets) const {
    size_t count = 0;
    for (uint32_t rank = 0; rank < link().size(); ++rank) {
      size_t rows = list_rows(core, routes, rank, targets + count);
      if (rows > 1 && rank != link().rank()) {
        const size_t lane = core.load(peers(core) + rank).lane;
        TW_GLOBAL void* target = link().direct(rank, lane + lane_row(args_.tokens, token));
        core.store(targets + count, target);
        rows = 1;
      }
      count += rows;
    }
    return count;
  }

  template <class Core>
  TW_FN void send(Core& core) {
    auto* cursors = at<uint32_t>(core.scratch(), layout_.cursors);
    auto* targets = at<TW_GLOBAL void*>(core.scratch(), layout_.targets);
    const size_t top_k = args_.layer.top_k;
    const Range tokens = share(core, {0, args_.tokens});
    const size_t first = tokens.begin * top_k;
    const size_t length = (tokens.end * top_k) - first;
    core.number(args_.routes + first, length, cursors);
    core.write_back(args_.routes + first, length * sizeof(Route));
    for (uint32_t peer = 0; args_.relay && length != 0 && peer < link().size(); ++peer) {
      if (peer == link().rank()) continue;
      link().put(core, peer, core.load(peers(core) + peer).lane + (first * sizeof(Route)),
                 args_.routes + first, length * sizeof(Route));
    }
    for (uint32_t token = tokens.begin; token < tokens.end; ++token) {
      const TW_GLOBAL Route* routes = args_.routes + (token * top_k);
      const size_t count = args_.relay ? list_relays(core, routes, token, targets)
                                       : list_rows(core, routes, kNoRank, targets);
      core.fan_out(targets, count, args_.x.row(token), args_.layer.row_bytes());
    }
    if (args_.weights.rows == 0) return;
    core.widen(args_.weights, tokens, args_.kept_weights);
    core.write_back(args_.kept_weights + first, length * sizeof(float));
  }

  template <class Core>
  TW_FN void fan_out_relayed(Core& core) {
    auto* targets = at<TW_GLOBAL void*>(core.scratch(), layout_.targets);
    const size_t top_k = args_.layer.top_k;
    const uint32_t self = link().rank();
    TW_GLOBAL char* lane = link().direct(self, core.load(peers(core) + self).lane);
    for (uint32_t source = 0; source < link().size(); ++source) {
      if (source == self) continue;
      const uint32_t all = core.load(peers(core) + source).relayed_tokens;
      const Range tokens = share(core, {0, all});
      for (uint32_t token = tokens.begin; token < tokens.end; ++token) {
        const TW_GLOBAL Route* routes = at<Route>(lane, token * top_k * sizeof(Route));
        core.invalidate(routes, top_k * sizeof(Route));
        const size_t count = list_rows(core, routes, self, targets);
        if (count > 1)
          core.fan_out(targets, count, lane + lane_row(all, token), args_.layer.row_bytes());
      }
      lane += lane_bytes(all);
    }
    core.drain();
  }

  template <class Core>
  TW_FN Step finish(Core& core, Outcome outcome) {
    if (core.index() == 0) {
      report_.outcome = outcome;
      core.store(args_.report, report_);
      core.write_back(args_.report, sizeof(DispatchReport));
    }
    return Step::kDone;
  }

  Args args_;
  Layout layout_;
  TW_GLOBAL void* shared_;
  Exchange<Link> exchange_;
  Phase phase_ = Phase::kCount;
  uint32_t announced_ = 0;  // experts whose counts have been exchanged
  DispatchReport report_{Outcome::kDone, 0, kNoBadRoute, 0};
};

}  // namespace tilewire::kernels
