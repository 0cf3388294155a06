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

#include "tilewire/kernels/answers.hpp"
#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/exchange.hpp"
#include "tilewire/kernels/inbox.hpp"
#include "tilewire/kernels/lanes.hpp"
#include "tilewire/kernels/routes.hpp"

namespace tilewire::kernels {

// What a rank tells the others.
struct CombineNotice : Answers {
  Offer inbox;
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
  // Partial sums are made in scratch and put in runs of about this much, or with 0 in place.
  size_t run_bytes;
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
    terms = scratch.place<tw_term>(size_t{2} * args.layer.top_k);  // of two tokens
    if (args.own.y == kNotShared && !args.whole_rows && ranks > 1 && args.run_bytes != 0) {
      const size_t slot = InboxShape(args.layer, false, args.chunk_bytes, ranks).slot_bytes();
      run_slots = static_cast<uint32_t>((args.run_bytes + slot - 1) / slot);
      run = scratch.place<char>(run_slots * slot);
    }
    scratch_bytes = scratch.bytes();
  }

  size_t notices, staged, terms;
  size_t run = 0;
  uint32_t run_slots = 0;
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
      : args_(args), layout_(args, link.size()), exchange_(core, link) {}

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
        chunks_ == 0 ? sum_in_place(core) : sum_chunk(core);
        if (++chunk_ < chunks_) return enter(Phase::kStage);
        core.drain();
        // The next call's first exchange is credit enough for the inbox.
        if (!any_in_place_) return finish(core, Outcome::kDone);
        phase_ = Phase::kConfirm;
        [[fallthrough]];
      case Phase::kConfirm:
        if (!held_still(core, link(), link().size(), [](uint32_t rank) { return rank; }))
          return Step::kBlocked;  // until the core is stopped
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

  // Tokens take turns with two lists, so that the next one's can be made before this one's is used.
  template <class Core>
  [[nodiscard]] TW_FN TW_GLOBAL tw_term* terms(Core& core, uint32_t token) const {
    return at<tw_term>(core.scratch(), layout_.terms) + (size_t{token & 1} * args_.layer.top_k);
  }

  // One token's.
  template <class Core>
  [[nodiscard]] TW_FN Choices choices(Core& core, uint32_t rank, const CombineNotice& notice,
                                      uint32_t token) const {
    return Choices::of(link(), rank, notice).of_token(core, token, args_.layer.top_k);
  }

  template <class Core>
  TW_FN void prepare(Core& core) {
    if (args_.new_weights.rows == 0) return;
    core.widen(args_.new_weights, share(core, {0, args_.own.tokens}),
               link().template direct<float>(link().rank(), args_.own.weights));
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
    TW_GLOBAL CombineNotice* kept = notices(core);
    each(core, link().size(), [&](auto& lane, uint32_t rank) {
      lane.store(kept + rank, lane.load(exchange_.template body<CombineNotice>(lane, rank)));
    });
    const auto any_output = [&](bool shared) {
      return any(core, link().size(), [&](auto& lane, uint32_t rank) {
        return (lane.load(&kept[rank].y) != kNotShared) == shared;
      });
    };
    any_in_place_ = any_output(true);
    if (link().size() == 1 || !any_output(false)) return true;

    inbox_ = InboxShape(args_.layer, args_.whole_rows, args_.chunk_bytes, link().size());
    bool fits = true;
    uint32_t most_tokens = 0;
    for (uint32_t rank = 0; rank < link().size(); ++rank) {
      const CombineNotice notice = core.load(kept + rank);
      fits = fits && inbox_.bytes(notice.tokens) <= notice.inbox.bytes;
      most_tokens = larger(most_tokens, notice.tokens);
    }
    chunks_ = inbox_.chunks(most_tokens);
    core.zero(at<uint32_t>(core.scratch(), layout_.staged), link().size());
    return fits;
  }

  [[nodiscard]] TW_FN InboxShape::Lane inbox_lane(uint32_t owner, const CombineNotice& notice,
                                                  uint32_t source) const {
    return inbox_.lane(owner, notice.tokens, notice.inbox.offset, source, chunk_);
  }

  // Writes this rank's part of the chunk into each peer's inbox.
  template <class Core>
  TW_FN void stage(Core& core) {
    for (uint32_t hop = 1; hop < link().size(); ++hop) {
      const uint32_t peer = (link().rank() + hop) % link().size();
      const CombineNotice notice = core.load(notices(core) + peer);
      const Range tokens = share(core, inbox_.tokens_in(chunk_, notice.tokens));
      if (args_.whole_rows) {
        stage_rows(core, peer, notice, tokens);
      } else {
        stage_sums(core, peer, notice, tokens);
      }
    }
  }

  // Lists this rank's rows for one of a peer's tokens as terms.
  template <class Core>
  TW_FN size_t collect_answers(Core& core, uint32_t peer, const CombineNotice& notice,
                               uint32_t token) {
    const Choices chosen = choices(core, peer, notice, token);
    const auto answer = [&](auto& lane, uint32_t slot, tw_term& term) {
      const Route route = lane.load(chosen.routes + slot);
      const float weight = chosen.weight(lane, slot);
      // The row is checked because a peer that has given up no longer keeps its routes.
      if (route.rank != link().rank() || route.row >= args_.y_rows) return false;
      term = {args_.y.row(route.row), weight, args_.layer.dtype};
      return true;
    };
    return collect(core, args_.layer.top_k, terms(core, token), answer);
  }

  template <class Core>
  TW_FN void stage_rows(Core& core, uint32_t peer, const CombineNotice& notice, Range tokens) {
    const InboxShape::Lane target = inbox_lane(peer, notice, link().rank());
    for (uint32_t token = tokens.begin; token < tokens.end; ++token) {
      const size_t count = collect_answers(core, peer, notice, token);
      for (size_t i = 0; i < count; ++i) {
        link().put(core, peer, target.slot(token, i), core.load(terms(core, token) + i).row,
                   args_.layer.row_bytes());
      }
    }
  }

  template <class Core>
  TW_FN void stage_sums(Core& core, uint32_t peer, const CombineNotice& notice, Range tokens) {
    const InboxShape::Lane target = inbox_lane(peer, notice, link().rank());
    const Layer& layer = args_.layer;
    auto* run = at<char>(core.scratch(), layout_.run);
    const bool in_place = args_.run_bytes == 0;
    uint32_t first = tokens.begin;  // The run holds the tokens from this one on.
    const auto put_run = [&](uint32_t end) {
      if (first == end || in_place) return;
      core.drain();
      link().put(core, peer, target.slot(first), run, (end - first) * target.slot_bytes);
      core.drain();
      first = end;
    };
    for (uint32_t token = tokens.begin; token < tokens.end; ++token) {
      const size_t count = collect_answers(core, peer, notice, token);
      if (count == 0 || token - first == layout_.run_slots) put_run(token);
      if (count == 0) {
        ++first;
        continue;
      }
      TW_GLOBAL char* slot = in_place ? link().direct(peer, target.slot(token))
                                      : run + ((token - first) * target.slot_bytes);
      const PartialSum part{at<tw_dtype>(slot, 0), slot + InboxShape::kHeaderBytes,
                            link().direct(peer, target.wide_slot(token))};
      sum_part(core, part, layer.dtype, terms(core, token), count, layer.hidden);
      if (in_place) core.write_back(slot, sizeof(tw_dtype));
    }
    put_run(tokens.end);
  }

  // Sums all of this rank's tokens, when nothing is staged. Their rows lie scattered over the
  // ranks' caches, so the core is told of each token's while it sums those of the token before.
  template <class Core>
  TW_FN void sum_in_place(Core& core) {
    const Range tokens = share(core, {0, args_.own.tokens});
    size_t count = tokens.begin < tokens.end ? collect_rows<false>(core, tokens.begin) : 0;
    for (uint32_t token = tokens.begin; token < tokens.end; ++token) {
      const size_t next_count = token + 1 < tokens.end ? collect_rows<false>(core, token + 1) : 0;
      core.foresee(terms(core, token + 1), next_count);
      sum_token(core, token, count);
      count = next_count;
    }
  }

  // Sums this rank's tokens of the chunk. An inbox is read in order, and needs no hint.
  template <class Core>
  TW_FN void sum_chunk(Core& core) {
    const Range tokens = share(core, inbox_.tokens_in(chunk_, args_.own.tokens));
    for (uint32_t token = tokens.begin; token < tokens.end; ++token) {
      sum_token(core, token, collect_partial_sums(core, token, collect_rows<true>(core, token)));
    }
  }

  template <class Core>
  TW_FN void sum_token(Core& core, uint32_t token, size_t count) {
    core.sum(args_.out.row(token), args_.layer.dtype, terms(core, token), count, args_.layer.hidden,
             Use::kLater);
  }

  // Lists a token's whole rows as terms, and notes its routes to each peer that stages.
  template <bool Staged, class Core>
  TW_FN size_t collect_rows(Core& core, uint32_t token) {
    auto* staged = at<uint32_t>(core.scratch(), layout_.staged);
    const TW_GLOBAL CombineNotice* known = notices(core);
    const uint32_t self = link().rank();
    const Choices chosen = choices(core, self, args_.own, token);
    const auto whole_row = [&](auto& lane, uint32_t slot, tw_term& term) {
      const Route route = lane.load(chosen.routes + slot);
      term = {nullptr, chosen.weight(lane, slot), args_.layer.dtype};
      if (route.rank == kNoRank) return false;
      const CombineNotice notice = lane.load(known + route.rank);
      if (route.rank == self) {
        term.row = args_.y.row(route.row);
      } else if (!Staged || notice.y != kNotShared) {
        term.row = notice.rows(link(), route.rank).row(route.row);
      } else if (args_.whole_rows) {
        const uint32_t earlier = lane.load(staged + route.rank);
        lane.store(staged + route.rank, earlier + 1);
        term.row =
            link().direct(self, inbox_lane(self, args_.own, route.rank).slot(token, earlier));
      } else {
        lane.store(staged + route.rank, uint32_t{1});
        return false;
      }
      return true;
    };
    return Staged && args_.whole_rows
               ? collect_in_turn(core, args_.layer.top_k, terms(core, token), whole_row)
               : collect(core, args_.layer.top_k, terms(core, token), whole_row);
  }

  // Appends a token's partial sums to its `count` terms, and clears what collect_rows noted.
  template <class Core>
  TW_FN size_t collect_partial_sums(Core& core, uint32_t token, size_t count) {
    auto* staged = at<uint32_t>(core.scratch(), layout_.staged);
    const uint32_t self = link().rank();
    const auto partial_sum = [&](auto& lane, uint32_t source, tw_term& term) {
      if (lane.load(staged + source) == 0) return false;
      lane.store(staged + source, uint32_t{0});
      if (args_.whole_rows) return false;
      const InboxShape::Lane from = inbox_lane(self, args_.own, source);
      TW_GLOBAL char* slot = link().direct(self, from.slot(token));
      lane.invalidate(slot, sizeof(tw_dtype));
      const tw_dtype dtype = lane.load(at<tw_dtype>(slot, 0));
      term = {dtype == args_.layer.dtype ? slot + InboxShape::kHeaderBytes
                                         : link().direct(self, from.wide_slot(token)),
              1.0F, dtype};
      return true;
    };
    return count + collect(core, link().size(), terms(core, token) + count, partial_sum);
  }

  template <class Core>
  TW_FN Step finish(Core& core, Outcome outcome) {
    if (core.index() == 0) {
      core.store(args_.report, CombineReport{outcome, chunks_ != 0});
      core.write_back(args_.report, sizeof(CombineReport));
    }
    return Step::kDone;
  }

  const Args& args_;
  Layout layout_;
  InboxShape inbox_;  // only if some rank stages
  Exchange<Link> exchange_;
  Phase phase_ = Phase::kPrepare;
  bool any_in_place_ = false;
  uint32_t chunks_ = 0;  // 0 if no rank stages
  uint32_t chunk_ = 0;
};

}  // namespace tilewire::kernels
