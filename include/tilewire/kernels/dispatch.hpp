// Dispatch: every token's row goes straight from the caller's array to its final place.
//
//   1. Each core counts its tokens' routes by expert.
//   2. An exchange carries each rank's counts, and the block in which it offers to receive.
//   3. Each core derives every row's place from all the counts, and writes its rows there.
//   4. An exchange says that the rows have landed.
//
// Each row is read once and written once for each of its experts.
#pragma once

#include "tilewire/kernels/control.hpp"
#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/exchange.hpp"
#include "tilewire/kernels/routes.hpp"
#include "tilewire/kernels/serial_ops.hpp"

namespace tilewire::kernels {

struct DispatchReport {
  Outcome outcome;
  uint32_t rows;       // that this rank received, or needs room for
  uint32_t bad_route;  // if this rank refused: the first whose id is out of range
};

struct DispatchArgs {
  Layer layer;
  uint64_t signature;
  uint32_t tokens;
  Rows x;
  tw_matrix ids;
  tw_matrix weights;  // with no rows if there are none
  Offer offer;

  TW_GLOBAL Route* routes;        // out: [tokens, top_k]
  TW_GLOBAL float* kept_weights;  // out: [tokens, top_k]
  TW_GLOBAL int64_t* counts;      // out: [local experts]
  TW_GLOBAL DispatchReport* report;
};

// Where dispatch keeps things in each core's scratch, and in a workspace that the cores share.
struct DispatchLayout {
  TW_FN DispatchLayout(const DispatchArgs& args, uint32_t ranks) {
    Packer scratch;
    notice = scratch.place<char>(control::kBodyBytes);
    totals = scratch.place<uint32_t>(args.layer.experts);
    cursors = scratch.place<uint32_t>(args.layer.experts);
    blocks = scratch.place<TW_GLOBAL char*>(ranks);
    targets = scratch.place<TW_GLOBAL void*>(args.layer.top_k);
    scratch_bytes = scratch.bytes();
    // A core's counts, then its first bad route.
    shared_bytes = round_up((args.layer.experts + 1) * sizeof(uint32_t), kLineBytes);
  }

  size_t notice, totals, cursors, blocks, targets;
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
    }
    return finish(core, Outcome::kDone);
  }

 private:
  enum class Phase : uint8_t { kCount, kAnnounce, kSend, kLand };

  // More experts than this take several exchanges.
  static constexpr uint32_t kCountsPerNotice =
      (control::kBodyBytes - sizeof(Offer)) / sizeof(uint32_t);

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
    auto* offer = at<Offer>(core.scratch(), layout_.notice);
    auto* counts = at<uint32_t>(offer, sizeof(Offer));
    core.store(offer, args_.offer);
    core.zero(counts, length);
    for (uint32_t other = 0; other < core.count(); ++other) {
      core.invalidate(counts_of(other), layout_.shared_bytes);
      core.add(counts, counts_of(other) + announced_, length);
      bad_route_ = smaller(bad_route_, core.load(counts_of(other) + args_.layer.experts));
    }
    return {bad_route_ == kNoBadRoute ? args_.signature : kRefusal, offer,
            sizeof(Offer) + (length * sizeof(uint32_t))};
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
      const auto* offer =
          exchange_.template body<Offer>(core, source, sizeof(Offer) + (length * sizeof(uint32_t)));
      if (source == link().rank() && source != 0) core.add(cursors, totals, length);
      core.add(totals, reinterpret_cast<const TW_GLOBAL uint32_t*>(offer + 1), length);
    }
    for (uint32_t other = 0; other < core.index(); ++other) {
      core.invalidate(counts_of(other), layout_.shared_bytes);
      core.add(cursors, counts_of(other) + announced_, length);
    }
    announced_ += length;
  }

  // Points each cursor at this core's first row for that expert. False if any offer is too small.
  template <class Core>
  TW_FN bool place(Core& core) {
    const auto* totals = at<uint32_t>(core.scratch(), layout_.totals);
    auto* cursors = at<uint32_t>(core.scratch(), layout_.cursors);
    auto* blocks = at<TW_GLOBAL char*>(core.scratch(), layout_.blocks);
    bool fits = true;
    for (uint32_t rank = 0; rank < link().size(); ++rank) {
      const uint32_t first = core.load(args_.layer.first_position + rank);
      const uint32_t length = core.load(args_.layer.first_position + rank + 1) - first;
      const uint32_t rows = core.scan(cursors + first, totals + first, length);
      const Offer offer = core.load(exchange_.template body<Offer>(core, rank));
      fits = fits && rows * args_.layer.row_bytes() <= offer.bytes;
      core.store(blocks + rank, link().direct(rank, offer.offset));
      if (rank != link().rank() || core.index() != 0) continue;
      rows_ = rows;
      for (uint32_t i = 0; i < length; ++i) {
        core.store(args_.counts + i, int64_t{core.load(totals + first + i)});
      }
      core.write_back(args_.counts, length * sizeof(int64_t));
    }
    return fits;
  }

  template <class Core>
  TW_FN void send(Core& core) {
    auto* cursors = at<uint32_t>(core.scratch(), layout_.cursors);
    const auto* blocks = at<TW_GLOBAL char*>(core.scratch(), layout_.blocks);
    auto* targets = at<TW_GLOBAL void*>(core.scratch(), layout_.targets);
    const size_t row_bytes = args_.layer.row_bytes();
    const size_t top_k = args_.layer.top_k;
    const Range tokens = share(core, {0, args_.tokens});
    for (uint32_t token = tokens.begin; token < tokens.end; ++token) {
      TW_GLOBAL Route* routes = args_.routes + (token * top_k);
      size_t count = 0;
      for (size_t slot = 0; slot < top_k; ++slot) {
        const Route seat = core.load(routes + slot);
        if (seat.rank == kNoRank) continue;
        const uint32_t row = core.load(cursors + seat.row);
        core.store(cursors + seat.row, row + 1);
        core.store(routes + slot, Route{seat.rank, row});
        TW_GLOBAL void* target = core.load(blocks + seat.rank) + (row * row_bytes);
        core.store(targets + count++, target);
      }
      core.fan_out(targets, count, args_.x.row(token), row_bytes);
    }
    const size_t first = tokens.begin * top_k;
    const size_t length = (tokens.end * top_k) - first;
    core.write_back(args_.routes + first, length * sizeof(Route));
    if (args_.weights.rows == 0) return;
    core.widen(args_.weights, tokens, args_.kept_weights);
    core.write_back(args_.kept_weights + first, length * sizeof(float));
  }

  template <class Core>
  TW_FN Step finish(Core& core, Outcome outcome) {
    if (core.index() == 0) {
      core.store(args_.report, DispatchReport{outcome, rows_, bad_route_});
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
  uint32_t rows_ = 0;
  uint32_t bad_route_ = kNoBadRoute;
};

}  // namespace tilewire::kernels
