// Combine: each token's rank sums its experts' rows, by the cheapest path to each peer.
//
//   1. An exchange says where each rank's expert output lies.
//   2. Output in a rank's arena is read in place: each row is read once and nothing is staged.
//      A rank whose output is private writes one partial sum a token (or, for invariant bits, the
//      whole rows) into the inbox of the token's rank, with an exchange after each chunk.
//   3. If anything was read in place, an exchange says that the reading is over.
//
// A token's sum takes its rows in slot order, then its partial sums in rank order.
#pragma once

#include "tilewire/kernels/control.hpp"
#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/exchange.hpp"
#include "tilewire/kernels/inbox.hpp"
#include "tilewire/kernels/routes.hpp"

namespace tilewire::kernels {

// In place of an offset: the thing is not in the arena.
inline constexpr uint64_t kNotShared = UINT64_MAX;

// What a rank tells the others. Offsets are in its arena.
struct CombineNotice {
  uint64_t y;
  int64_t y_stride;
  uint64_t routes;
  uint64_t weights;  // FP32; kNotShared means ones
  Offer inbox;
  uint32_t tokens;
};

struct CombineReport {
  Outcome outcome;
  bool staged;  // Some rank's output is private, so the inboxes are needed.
};

struct CombineArgs {
  Layer layer;
  uint64_t signature;
  bool whole_rows;     // equal on all ranks
  size_t chunk_bytes;  // equal on all ranks; see InboxShape
  CombineNotice own;
  Rows y;
  uint32_t y_rows;
  tw_matrix new_weights;  // if it has rows, they are first converted into own.weights
  Rows out;
  TW_GLOBAL CombineReport* report;
};

struct CombineLayout {
  TW_FN CombineLayout(const CombineArgs& args, uint32_t ranks) {
    Packer scratch;
    notices = scratch.place<CombineNotice>(ranks);
    staged = scratch.place<uint32_t>(ranks);
    terms = scratch.place<tw_term>(args.layer.top_k);
    const bool sums = args.own.y == kNotShared && !args.whole_rows && ranks > 1;
    partial_sum = scratch.place<char>(
        sums ? InboxShape::kHeaderBytes + (args.layer.hidden * sizeof(float)) : 0);
    scratch_bytes = scratch.bytes();
  }

  size_t notices, staged, terms, partial_sum;
  size_t scratch_bytes;
  size_t shared_bytes = 0;
};

template <class Link>
class Combine {
 public:
  using Args = CombineArgs;
  using Layout = CombineLayout;

  template <class Core>
  TW_FN Combine(Core& core, const Link& link, const Args& args, TW_GLOBAL void* /*shared*/)
      : args_(args),
        layout_(args, link.size()),
        inbox_(args.layer, args.whole_rows, args.chunk_bytes, link.size()),
        exchange_(core, link) {}

  template <class Core>
  TW_FN Step step(Core& core) {
    switch (phase_) {
      case Phase::kPrepare:
        prepare(core);
        phase_ = Phase::kAnnounce;
        [[fallthrough]];
      case Phase::kAnnounce:
        if (!exchange_.advance(core, [&] { return compose(core); })) return Step::kBlocked;
        if (!exchange_.agreed(core, args_.signature)) return finish(core, Outcome::kDisagreed);
        if (!survey(core)) return finish(core, Outcome::kNeedsRoom);
        return enter(chunks_ == 0 ? Phase::kSum : Phase::kStage);
      case Phase::kStage:
        if (args_.own.y == kNotShared) stage(core);
        phase_ = Phase::kAwaitChunk;
        [[fallthrough]];
      case Phase::kAwaitChunk:
        // Also the credit for the other half of each inbox: its owner has summed the chunk before.
        if (!exchange_.barrier(core, args_.signature)) return Step::kBlocked;
        return enter(Phase::kSum);
      case Phase::kSum:
        sum(core);
        if (++chunk_ < chunks_) return enter(Phase::kStage);
        core.drain();
        // The next call's first exchange is credit enough for the inbox.
        if (!any_in_place_) return finish(core, Outcome::kDone);
        phase_ = Phase::kConfirm;
        [[fallthrough]];
      case Phase::kConfirm:
        if (!owners_held_still(core)) return Step::kBlocked;  // until the core is stopped
        phase_ = Phase::kRelease;
        [[fallthrough]];
      case Phase::kRelease:
        if (!exchange_.barrier(core, args_.signature)) return Step::kBlocked;
    }
    return finish(core, Outcome::kDone);
  }

 private:
  enum class Phase : uint8_t { kPrepare, kAnnounce, kStage, kAwaitChunk, kSum, kConfirm, kRelease };

  [[nodiscard]] TW_FN const Link& link() const { return exchange_.link(); }

  TW_FN Step enter(Phase phase) {
    phase_ = phase;
    return Step::kAdvanced;
  }

  template <class Core>
  [[nodiscard]] TW_FN TW_GLOBAL CombineNotice* notices(Core& core) const {
    return at<CombineNotice>(core.scratch(), layout_.notices);
  }

  // One token's routes and weights.
  struct Choices {
    const TW_GLOBAL Route* routes;
    const TW_GLOBAL float* weights;

    template <class Core>
    [[nodiscard]] TW_FN float weight(Core& core, size_t slot) const {
      return weights == nullptr ? 1.0F : core.load(weights + slot);
    }
  };

  template <class Core>
  [[nodiscard]] TW_FN Choices choices(Core& core, uint32_t rank, const CombineNotice& notice,
                                      uint32_t token) const {
    const size_t top_k = args_.layer.top_k;
    Choices result{link().template direct<Route>(rank, notice.routes) + (token * top_k), nullptr};
    core.invalidate(result.routes, top_k * sizeof(Route));
    if (notice.weights != kNotShared) {
      result.weights = link().template direct<float>(rank, notice.weights) + (token * top_k);
      core.invalidate(result.weights, top_k * sizeof(float));
    }
    return result;
  }

  template <class Core>
  TW_FN void prepare(Core& core) {
    if (args_.new_weights.rows == 0) return;
    const Range tokens = share(core, {0, args_.own.tokens});
    const size_t top_k = args_.layer.top_k;
    auto* weights = link().template direct<float>(link().rank(), args_.own.weights);
    core.widen(args_.new_weights, tokens, weights);
    core.write_back(weights + (tokens.begin * top_k),
                    (tokens.end - tokens.begin) * top_k * sizeof(float));
  }

  template <class Core>
  TW_FN Notice compose(Core& core) {
    TW_GLOBAL CombineNotice* own = notices(core) + link().rank();
    core.store(own, args_.own);
    return {args_.signature, own, sizeof(CombineNotice)};
  }

  // Keeps the notices and chooses the path. False if any inbox is too small.
  template <class Core>
  TW_FN bool survey(Core& core) {
    bool any_private = false;
    bool fits = true;
    uint32_t most_tokens = 0;
    for (uint32_t rank = 0; rank < link().size(); ++rank) {
      const CombineNotice notice = core.load(exchange_.template body<CombineNotice>(core, rank));
      core.store(notices(core) + rank, notice);
      (notice.y == kNotShared ? any_private : any_in_place_) = true;
      fits = fits && inbox_.bytes(notice.tokens) <= notice.inbox.bytes;
      most_tokens = larger(most_tokens, notice.tokens);
    }
    if (!any_private || link().size() == 1) return true;
    chunks_ = inbox_.chunks(most_tokens);
    core.zero(at<uint32_t>(core.scratch(), layout_.staged), link().size());
    return fits;
  }

  // Writes this rank's part of the chunk into each peer's inbox.
  template <class Core>
  TW_FN void stage(Core& core) {
    auto* terms = at<tw_term>(core.scratch(), layout_.terms);
    const uint32_t self = link().rank();
    for (uint32_t hop = 1; hop < link().size(); ++hop) {
      const uint32_t peer = (self + hop) % link().size();
      const CombineNotice notice = core.load(notices(core) + peer);
      const Range tokens = share(core, inbox_.tokens_in(chunk_, notice.tokens));
      for (uint32_t token = tokens.begin; token < tokens.end; ++token) {
        const Choices chosen = choices(core, peer, notice, token);
        size_t count = 0;
        for (size_t slot = 0; slot < args_.layer.top_k; ++slot) {
          const Route route = core.load(chosen.routes + slot);
          // The row is checked because a peer that has given up no longer keeps its routes.
          if (route.rank != self || route.row >= args_.y_rows) continue;
          core.store(terms + count++,
                     tw_term{args_.y.row(route.row), chosen.weight(core, slot), args_.layer.dtype});
        }
        if (count == 0) continue;
        const size_t offset = inbox_.slot(peer, notice.tokens, self, chunk_, token);
        deliver(core, peer, notice.inbox.offset + offset, inbox_.plane_bytes(notice.tokens), count);
      }
    }
  }

  // Writes the first `count` terms to one slot of a peer's inbox.
  template <class Core>
  TW_FN void deliver(Core& core, uint32_t peer, size_t offset, size_t plane_bytes, size_t count) {
    const auto* terms = at<tw_term>(core.scratch(), layout_.terms);
    const Layer& layer = args_.layer;
    if (args_.whole_rows) {
      for (size_t i = 0; i < count; ++i) {
        link().put(core, peer, offset + (i * plane_bytes), core.load(terms + i).row,
                   layer.row_bytes());
      }
      return;
    }
    // Summed in scratch and then put: a copy takes whole lines, while the stores of a sum would
    // first fetch each line from the peer's cache.
    auto* header = at<tw_dtype>(core.scratch(), layout_.partial_sum);
    auto* row = at<char>(header, InboxShape::kHeaderBytes);
    tw_dtype dtype = layer.dtype;
    core.drain();
    if (core.sum(row, dtype, terms, count, layer.hidden, Use::kSoon)) {
      // The token's total may be finite although this part of it is not.
      dtype = TW_FLOAT32;
      core.sum(row, dtype, terms, count, layer.hidden, Use::kSoon);
    }
    core.store(header, dtype);
    core.drain();
    link().put(core, peer, offset, header,
               InboxShape::kHeaderBytes + (layer.hidden * tw_dtype_size(dtype)));
  }

  // Sums this rank's tokens of the chunk, or all of them if nothing is staged.
  template <class Core>
  TW_FN void sum(Core& core) {
    const uint32_t all = args_.own.tokens;
    const Range tokens = share(core, chunks_ == 0 ? Range{0, all} : inbox_.tokens_in(chunk_, all));
    for (uint32_t token = tokens.begin; token < tokens.end; ++token) {
      size_t count = collect_rows(core, token);
      if (chunks_ != 0) count = collect_partial_sums(core, token, count);
      core.sum(args_.out.row(token), args_.layer.dtype, at<tw_term>(core.scratch(), layout_.terms),
               count, args_.layer.hidden, Use::kLater);
    }
  }

  [[nodiscard]] TW_FN TW_GLOBAL char* received(uint32_t source, uint32_t token) const {
    const size_t offset = inbox_.slot(link().rank(), args_.own.tokens, source, chunk_, token);
    return link().direct(link().rank(), args_.own.inbox.offset + offset);
  }

  // Lists a token's whole rows as terms, and counts its routes to each peer that stages.
  template <class Core>
  TW_FN size_t collect_rows(Core& core, uint32_t token) {
    auto* terms = at<tw_term>(core.scratch(), layout_.terms);
    auto* staged = at<uint32_t>(core.scratch(), layout_.staged);
    const Choices chosen = choices(core, link().rank(), args_.own, token);
    size_t count = 0;
    for (size_t slot = 0; slot < args_.layer.top_k; ++slot) {
      const Route route = core.load(chosen.routes + slot);
      if (route.rank == kNoRank) continue;
      const CombineNotice notice = core.load(notices(core) + route.rank);
      const TW_GLOBAL char* row = nullptr;
      if (route.rank == link().rank()) {
        row = args_.y.row(route.row);
      } else if (notice.y != kNotShared) {
        row = Rows{link().direct(route.rank, notice.y), notice.y_stride}.row(route.row);
      } else {
        const uint32_t earlier = core.load(staged + route.rank);
        core.store(staged + route.rank, earlier + 1);
        if (!args_.whole_rows) continue;
        row = received(route.rank, token) + (earlier * inbox_.plane_bytes(args_.own.tokens));
      }
      core.store(terms + count++, tw_term{row, chosen.weight(core, slot), args_.layer.dtype});
    }
    return count;
  }

  // Appends a token's partial sums to its `count` terms, and clears what collect_rows counted.
  template <class Core>
  TW_FN size_t collect_partial_sums(Core& core, uint32_t token, size_t count) {
    auto* terms = at<tw_term>(core.scratch(), layout_.terms);
    auto* staged = at<uint32_t>(core.scratch(), layout_.staged);
    for (uint32_t source = 0; source < link().size(); ++source) {
      if (core.load(staged + source) == 0) continue;
      core.store(staged + source, uint32_t{0});
      if (args_.whole_rows) continue;
      TW_GLOBAL char* slot = received(source, token);
      core.invalidate(slot, sizeof(tw_dtype));
      const tw_dtype dtype = core.load(at<tw_dtype>(slot, 0));
      core.store(terms + count++, tw_term{slot + InboxShape::kHeaderBytes, 1.0F, dtype});
    }
    return count;
  }

  // A rank that gives up returns to its caller, who may change the rows that this core was reading.
  template <class Core>
  [[nodiscard]] TW_FN bool owners_held_still(Core& core) const {
    // Keeps the loads of rows ahead of the loads below. Pairs with the fence that follows the store
    // to an owner's state: if a row had changed, so had the state.
    core.finish_loads();
    for (uint32_t rank = 0; rank < link().size(); ++rank) {
      if (core.acquire(link().template direct<uint64_t>(rank, control::kState)) != 0) return false;
    }
    return true;
  }

  template <class Core>
  TW_FN Step finish(Core& core, Outcome outcome) {
    if (core.index() == 0) {
      core.store(args_.report, CombineReport{outcome, chunks_ != 0});
      core.write_back(args_.report, sizeof(CombineReport));
    }
    return Step::kDone;
  }

  Args args_;
  Layout layout_;
  InboxShape inbox_;
  Exchange<Link> exchange_;
  Phase phase_ = Phase::kPrepare;
  bool any_in_place_ = false;
  uint32_t chunks_ = 0;  // 0 if no rank stages
  uint32_t chunk_ = 0;
};

}  // namespace tilewire::kernels
