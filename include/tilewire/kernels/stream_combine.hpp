// Combine between hosts: packing, sending and summing overlap, chunk by chunk.
//
// A rank does up to one job for each *owner* of tokens, and each job is the same loop: list a
// token's terms, and put their sum (or, with whole rows, each of them) somewhere.
//
//   the rank is        its terms are                              and go to
//   not the agent      its own rows, if its output is private     the agent, as they are
//   the agent          the host's rows: in place, or sent to it   the owner, in the wire's format
//   the owner          those, and what the other hosts send       the output
//
// An agent sends as soon as its own host has announced the call. Rounds use two lanes in turn, and
// a rank's notice of one round is its credit for the lane of the round before. So no rank waits for
// another host before it sends, and what a call with mismatched ranks has sent is simply left
// unread.
//
// A token's sum takes its rows in slot order, then partial sums in rank order, then in host order.
#pragma once

#include "tilewire/kernels/answers.hpp"
#include "tilewire/kernels/blocks.hpp"
#include "tilewire/kernels/control.hpp"
#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/exchange.hpp"
#include "tilewire/kernels/guests.hpp"
#include "tilewire/kernels/meetings.hpp"
#include "tilewire/kernels/records.hpp"
#include "tilewire/kernels/streams.hpp"

namespace tilewire::kernels {

struct StreamNotice : Answers {
  uint32_t y_rows;
  uint32_t late_weights;  // Nonzero: they replace those that its agents got from dispatch.
};

// What decides a chunk's layout. Equal on all ranks.
struct CombineWire {
  tw_dtype dtype;  // of what crosses a link: the layer's, or that of a packed row
  bool whole_rows;
  bool framed;  // in blocks that carry their own flags

  [[nodiscard]] TW_FN RecordFormat near(const Layer& layer, uint32_t chunk_tokens) const {
    return {layer, layer.dtype, whole_rows, chunk_tokens, kLineBytes};
  }
  [[nodiscard]] TW_FN RecordFormat far(const Layer& layer, uint32_t chunk_tokens) const {
    return {layer, dtype, whole_rows, chunk_tokens, framed ? blocks::kPayloadBytes : kLineBytes};
  }
};

struct StreamCombineArgs {
  Layer layer;
  uint64_t signature;
  StreamArgs stream;
  CombineWire wire;
  const TW_GLOBAL Party* parties;  // [ranks]
  bool gate;                       // No work starts before every rank has announced the call.
  bool resumed;                    // The launch before ended with kNeedsWeights.
  StreamNotice own;
  Rows y;
  Rows out;
  TW_GLOBAL Outcome* outcome;
};

// What a core remembers, for the length of a chunk, of one pipe that leads to it.
struct StreamInput {
  RecordReader reader;
  uint32_t token;  // the last that has a partial sum in it, plus 1
  bool arrived;
};

struct StreamCombineLayout {
  TW_FN StreamCombineLayout(const StreamCombineArgs& args, uint32_t ranks)
      : stream(scratch, args.stream, ranks, args.wire.framed),
        notices(scratch.place<StreamNotice>(ranks)),
        own_notice(scratch.place<StreamNotice>(1)),
        inputs(scratch.place<StreamInput>(ranks + args.stream.staging.hosts.count)),
        terms(scratch.place<tw_term>(args.layer.top_k)),
        floats(scratch.place<float>(
            is_packed(args.wire.dtype) && !args.wire.whole_rows ? args.layer.hidden : 0)),
        scratch_bytes(scratch.bytes()) {}

  Packer scratch;
  StreamLayout stream;
  size_t notices, own_notice, inputs, terms, floats;
  size_t scratch_bytes;
  size_t shared_bytes = 0;
};

template <class Link>
class StreamCombine {
 public:
  using Args = StreamCombineArgs;
  using Layout = StreamCombineLayout;

  template <class Core>
  TW_FN StreamCombine(Core& core, const Link& link, const Args& args, TW_GLOBAL void* /*shared*/)
      : args_(args),
        layout_(args, link.size()),
        exchange_(core, link),
        streams_(core, link, args.stream, layout_.stream),
        near_(args.wire.near(args.layer, args.stream.chunk_tokens)),
        far_(args.wire.far(args.layer, args.stream.chunk_tokens)),
        host_(hosts().host_of[link.rank()]),
        members_(hosts().positions(host_)) {}

  template <class Core>
  TW_FN Step step(Core& core) {
    if (phase_ == Phase::kPublish) publish(core);
    const bool heard = !announced_ && listen(core);
    switch (phase_) {
      case Phase::kPublish:
      case Phase::kAwaitHost:
        if (!announced_ && (args_.gate || args_.resumed || !host_is_ready(core))) break;
        // Only an agent knows that its guests' weights have landed, but its neighbours read them
        // too.
        if (args_.resumed && !meet(core, Circle::kHost)) break;
        open(core);
        phase_ = Phase::kStream;
        [[fallthrough]];
      case Phase::kStream: {
        const bool moved = streams_.sweep(
            core,
            [&](uint32_t stream, Track& track) { return work(core, owner_of(stream), track); },
            [&](uint32_t stream) { return from_host(owner_of(stream), host_); });
        if (moved) return Step::kAdvanced;
        if (!announced_ || !streams_.finished()) break;
        phase_ = Phase::kRelease;
        [[fallthrough]];
      }
      case Phase::kRelease:  // Until here the neighbours may read this rank's rows and tables.
        if (!meet(core, Circle::kHost)) break;
        phase_ = Phase::kQuiet;
        [[fallthrough]];
      case Phase::kQuiet:
        if (streams_.quiet(core)) return finish(core);
    }
    return heard ? Step::kAdvanced : Step::kBlocked;
  }

 private:
  enum class Phase : uint8_t { kPublish, kAwaitHost, kStream, kRelease, kQuiet };

  // Inputs are the host's members, by position, and then the hosts. These two stand for none.
  static constexpr uint32_t kNowhere = UINT32_MAX;
  static constexpr uint32_t kInPlace = UINT32_MAX - 1;

  struct Job {
    uint32_t owner;
    bool agent;
    Range tokens;
    Choices chosen;  // from token 0 on
  };

  [[nodiscard]] TW_FN const Link& link() const { return exchange_.link(); }
  [[nodiscard]] TW_FN uint32_t self() const { return link().rank(); }
  [[nodiscard]] TW_FN const Hosts& hosts() const { return args_.stream.staging.hosts; }
  [[nodiscard]] TW_FN uint32_t members() const { return members_.end - members_.begin; }

  template <class Core>
  [[nodiscard]] TW_FN bool meet(Core& core, Circle circle, Place place = TW_HERE) {
    return meetings_.meet(core, link(), exchange_.sequence(), circle, place);
  }

  // The rank's own tokens come first, so that their credit can leave with a guest's chunk.
  [[nodiscard]] TW_FN uint32_t owner_of(uint32_t stream) const {
    return hosts().rank_at[(hosts().position_of[self()] + stream) % link().size()];
  }

  [[nodiscard]] TW_FN Pipe from_host(uint32_t owner, uint32_t host) const {
    return Staging::sums_from(args_.stream.staging, owner, host, exchange_.sequence());
  }
  [[nodiscard]] TW_FN Pipe pipe_of(uint32_t owner, uint32_t input) const {
    if (input >= members()) return from_host(owner, input - members());
    return Staging::share_of(args_.stream.staging, owner, hosts().rank_at[members_.begin + input]);
  }

  // ---- Announcing

  template <class Core>
  [[nodiscard]] TW_FN Notice own_notice(Core& core) const {
    return {args_.signature, at<StreamNotice>(core.scratch(), layout_.own_notice),
            sizeof(StreamNotice)};
  }

  template <class Core>
  TW_FN void publish(Core& core) {
    core.store(at<StreamNotice>(core.scratch(), layout_.own_notice), args_.own);
    const auto senders = streams_.senders();
    exchange_.open(core, own_notice(core), senders.mine() ? senders.index : link().size(),
                   senders.count);
    streams_.begin(exchange_.sequence());
    phase_ = Phase::kAwaitHost;
  }

  template <class Core>
  [[nodiscard]] TW_FN StreamNotice sent_by(Core& core, uint32_t rank) const {
    return core.load(exchange_.template body<StreamNotice>(core, rank));
  }

  template <class Core>
  [[nodiscard]] TW_FN bool withholds_weights(Core& core, uint32_t rank) const {
    return !args_.wire.whole_rows && !args_.resumed && sent_by(core, rank).late_weights != 0;
  }

  // Whether the neighbours have announced this call, and give no reason to think that work is vain.
  template <class Core>
  [[nodiscard]] TW_FN bool host_is_ready(Core& core) const {
    return !any(core, members(), [&](auto& lane, uint32_t member) {
      const uint32_t rank = hosts().rank_at[members_.begin + member];
      return !exchange_.heard(lane, rank) || !exchange_.signed_by(lane, rank, args_.signature) ||
             withholds_weights(lane, rank);
    });
  }

  // True at the moment when every rank has announced the call.
  template <class Core>
  TW_FN bool listen(Core& core) {
    announced_ = exchange_.close(core, own_notice(core));
    if (!announced_) return false;
    if (!exchange_.agreed(core, args_.signature)) {
      outcome_ = Outcome::kDisagreed;
    } else if (any(core, link().size(),
                   [&](auto& lane, uint32_t rank) { return withholds_weights(lane, rank); })) {
      outcome_ = Outcome::kNeedsWeights;
      if (core.index() == 0 && args_.own.late_weights != 0) send_weights(core);
    }
    if (outcome_ != Outcome::kDone) phase_ = Phase::kQuiet;
    return true;
  }

  // The next launch's notice follows them.
  template <class Core>
  TW_FN void send_weights(Core& core) {
    const uint32_t top_k = args_.layer.top_k;
    for (uint32_t host = 0; host < hosts().count; ++host) {
      if (host == host_) continue;
      const uint32_t agent = hosts().agent(self(), host);
      link().put(core, agent,
                 table(core, agent, self()) + GuestTable(args_.own.tokens, top_k).late_weights,
                 link().direct(self(), args_.own.weights),
                 size_t{args_.own.tokens} * top_k * sizeof(float));
    }
    core.drain();
  }

  template <class Core>
  TW_FN Step finish(Core& core) {
    if (core.index() == 0) {
      core.store(args_.outcome, outcome_);
      core.write_back(args_.outcome, sizeof(Outcome));
    }
    return Step::kDone;
  }

  // ---- Jobs

  // A neighbour's notice; for a guest, its tokens and its tables on this host.
  template <class Core>
  [[nodiscard]] TW_FN TW_GLOBAL StreamNotice* known(Core& core, uint32_t rank) const {
    return at<StreamNotice>(core.scratch(), layout_.notices) + rank;
  }

  template <class Core>
  [[nodiscard]] TW_FN size_t table(Core& core, uint32_t agent, uint32_t owner) const {
    const auto party_of = [&](uint32_t rank) { return core.load(args_.parties + rank); };
    return table_of(hosts(), args_.layer.top_k, agent, party_of, owner);
  }

  template <class Core>
  [[nodiscard]] TW_FN StreamNotice as_guest(Core& core, uint32_t agent, uint32_t owner) const {
    const Party party = core.load(args_.parties + owner);
    const GuestTable parts(party.tokens, args_.layer.top_k);
    StreamNotice notice{};
    notice.tokens = party.tokens;
    notice.routes = table(core, agent, owner);
    notice.weights = party.has_weights != 0 ? notice.routes + parts.weights : kNotShared;
    if (args_.resumed && sent_by(core, owner).late_weights != 0) {
      notice.weights = notice.routes + parts.late_weights;
    }
    return notice;
  }

  template <class Core>
  TW_FN void open(Core& core) {
    for (uint32_t stream = 0; stream < link().size(); ++stream) {
      const uint32_t owner = owner_of(stream);
      const uint32_t agent = hosts().agent(owner, host_);
      const bool has_job = agent == self() || args_.own.y == kNotShared;
      StreamNotice notice{};
      if (agent == owner) {
        notice = sent_by(core, owner);
      } else if (has_job) {
        notice = as_guest(core, agent, owner);
      }
      core.store(known(core, owner), notice);
      streams_.open(core, stream, has_job ? notice.tokens : 0, agent == self() && owner != self());
    }
  }

  template <class Core>
  TW_FN bool work(Core& core, uint32_t owner, Track& track) {
    const bool own = owner == self();
    if (own && !announced_) return false;
    const uint32_t agent = hosts().agent(owner, host_);
    Pipe onward{};
    if (agent != self()) {
      onward = Staging::share_of(args_.stream.staging, owner, self());
    } else if (!own) {
      onward = from_host(owner, host_);
    }
    if (!own && !streams_.has_room(core, onward, track)) return false;
    const StreamNotice notice = core.load(known(core, owner));
    const Job job{owner, agent == self(), streams_.tokens_in(track, notice.tokens),
                  Choices::of(link(), agent, notice)};
    if (job.agent && !inputs_arrived(core, job, track)) return false;

    RecordWriter writer(job.agent ? far_ : near_,
                        own ? nullptr : streams_.vacancy(core, onward, track));
    auto* terms = at<tw_term>(core.scratch(), layout_.terms);
    for (uint32_t token = job.tokens.begin; token < job.tokens.end; ++token) {
      const size_t count = list_terms(core, job, track, token);
      if (own) {
        core.sum(args_.out.row(token), args_.layer.dtype, terms, count, args_.layer.hidden,
                 Use::kLater);
      } else if (args_.wire.whole_rows) {
        for (size_t i = 0; i < count; ++i) writer.add_row(core, core.load(terms + i));
      } else if (count != 0) {
        writer.add_sum(core, token - job.tokens.begin, terms, count,
                       at<float>(core.scratch(), layout_.floats));
      }
    }
    const size_t bytes = own ? 0 : writer.close(core);
    core.drain();
    // Else the chunk is tried again, until the core is stopped.
    const auto member = [&](uint32_t index) { return hosts().rank_at[members_.begin + index]; };
    if (!held_still(core, link(), members(), member)) return false;
    if (!own) streams_.commit(core, onward, track, bytes);
    for (uint32_t input = 0; job.agent && input < inputs(job); ++input) {
      if (is_fed(core, input)) streams_.credit(core, pipe_of(owner, input), track);
    }
    return true;
  }

  // ---- Terms

  [[nodiscard]] TW_FN uint32_t inputs(const Job& job) const {
    return members() + (job.owner == self() ? hosts().count : 0);
  }

  template <class Core>
  [[nodiscard]] TW_FN TW_GLOBAL StreamInput* input_at(Core& core, uint32_t input) const {
    return at<StreamInput>(core.scratch(), layout_.inputs) + input;
  }

  // Whether a pipe leads from there to this rank.
  template <class Core>
  [[nodiscard]] TW_FN bool is_fed(Core& core, uint32_t input) const {
    if (input >= members()) return input - members() != host_;
    const uint32_t rank = hosts().rank_at[members_.begin + input];
    return rank != self() && core.load(&known(core, rank)->y) == kNotShared;
  }

  // Where a job gets a route's row. Another host may have written the route.
  template <class Core>
  [[nodiscard]] TW_FN uint32_t input_of(Core& core, const Job& job, Route route) const {
    if (route.rank >= link().size() || (!job.agent && route.rank != self())) return kNowhere;
    const uint32_t host = hosts().host_of[route.rank];
    if (host != host_) return job.owner == self() ? members() + host : kNowhere;
    if (route.row >= core.load(&known(core, route.rank)->y_rows)) return kNowhere;
    const uint32_t input = hosts().position_of[route.rank] - members_.begin;
    return is_fed(core, input) ? input : kInPlace;
  }

  template <class Core>
  TW_FN bool inputs_arrived(Core& core, const Job& job, Track& track) {
    for (uint32_t input = 0; input < inputs(job); ++input) {
      core.store(input_at(core, input), StreamInput{});
    }
    const size_t top_k = args_.layer.top_k;
    for (size_t index = job.tokens.begin * top_k; index < job.tokens.end * top_k; ++index) {
      const uint32_t input = input_of(core, job, core.load(job.chosen.routes + index));
      if (input >= kInPlace || core.load(&input_at(core, input)->arrived)) continue;
      if (!streams_.arrived(core, pipe_of(job.owner, input), track)) return false;
      core.store(&input_at(core, input)->arrived, true);
    }
    return true;
  }

  // The next record of an input.
  template <class Core>
  TW_FN tw_term take(Core& core, const Job& job, const Track& track, uint32_t input, uint32_t token,
                     float weight) {
    const bool far = input >= members();
    const RecordFormat& format = far ? far_ : near_;
    RecordReader reader = core.load(&input_at(core, input)->reader);
    if (reader.chunk == nullptr) {
      const StagingLane spare =
          far ? Staging(args_.stream.staging, self()).departures(input - members()) : StagingLane{};
      reader = RecordReader::open(core, format,
                                  streams_.contents(core, pipe_of(job.owner, input), track, spare));
    }
    const tw_term term = reader.take(core, format, token - job.tokens.begin, weight);
    core.store(&input_at(core, input)->reader, reader);
    return term;
  }

  template <class Core>
  TW_FN size_t list_terms(Core& core, const Job& job, const Track& track, uint32_t token) {
    auto* terms = at<tw_term>(core.scratch(), layout_.terms);
    const Choices chosen = job.chosen.of_token(core, token, args_.layer.top_k);
    size_t count = 0;
    for (uint32_t slot = 0; slot < args_.layer.top_k; ++slot) {
      const Route route = core.load(chosen.routes + slot);
      const uint32_t input = input_of(core, job, route);
      if (input == kNowhere) continue;
      if (input == kInPlace) {
        const Rows y = route.rank == self()
                           ? args_.y
                           : core.load(known(core, route.rank)).rows(link(), route.rank);
        core.store(terms + count++,
                   tw_term{y.row(route.row), chosen.weight(core, slot), args_.layer.dtype});
      } else if (args_.wire.whole_rows) {
        core.store(terms + count++,
                   take(core, job, track, input, token, chosen.weight(core, slot)));
      } else {
        core.store(&input_at(core, input)->token, token + 1);
      }
    }
    for (uint32_t input = 0; job.agent && !args_.wire.whole_rows && input < inputs(job); ++input) {
      if (core.load(&input_at(core, input)->token) != token + 1) continue;
      core.store(terms + count++, take(core, job, track, input, token, 1.0F));
    }
    return count;
  }

  const Args& args_;
  Layout layout_;
  Exchange<Link> exchange_;
  Streams<Link> streams_;
  Meetings meetings_{args_.stream.staging};
  RecordFormat near_;
  RecordFormat far_;
  uint32_t host_;
  Range members_;  // positions
  Phase phase_ = Phase::kPublish;
  bool announced_ = false;  // by every rank
  Outcome outcome_ = Outcome::kDone;
};

}  // namespace tilewire::kernels
