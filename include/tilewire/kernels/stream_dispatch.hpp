// Dispatch between hosts: a token crosses to a host once, and its agent fans it out there.
//
//   1. The ranks count, announce and place their rows, as on one host.
//   2. A rank writes the rows for its own host straight to their places. To each other host it
//      streams chunks: their routes, their weights, and the rows of the tokens that go there.
//   3. Agents fan their guests' rows out, and keep the routes and weights behind their own rows.
//   4. The ranks of each host meet: their rows have landed. No rank waits for another host again.
#pragma once

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/guests.hpp"
#include "tilewire/kernels/meetings.hpp"
#include "tilewire/kernels/placement.hpp"
#include "tilewire/kernels/streams.hpp"

namespace tilewire::kernels {

struct StreamDispatchArgs : DispatchArgs {
  StreamArgs stream;
  TW_GLOBAL Party* parties;  // out: [ranks]

  // Between the rows and the tables: room to cut the block in two, even if it has no rows.
  static constexpr size_t kGap = 2 * kLineBytes;
};

// Offsets in a chunk, which starts with its routes.
struct TokenChunk {
  TW_FN TokenChunk(const Layer& layer, uint32_t tokens) {
    Packer chunk;
    chunk.place<Route>(size_t{tokens} * layer.top_k);
    weights = chunk.place<float>(size_t{tokens} * layer.top_k);
    rows = chunk.bytes();
    most_bytes = rows + (tokens * layer.row_bytes());
  }

  size_t weights;
  size_t rows;
  size_t most_bytes;
};

struct StreamDispatchLayout : DispatchLayout {
  // A stream for each client, and then one to each host, which can take a credit along.
  TW_FN StreamDispatchLayout(const StreamDispatchArgs& args, uint32_t ranks)
      : DispatchLayout(args, ranks),
        stream(scratch, args.stream, args.stream.staging.hosts.count + ranks, false) {
    scratch_bytes = scratch.bytes();
  }

  StreamLayout stream;
};

template <class Link>
class StreamDispatch {
 public:
  using Args = StreamDispatchArgs;
  using Layout = StreamDispatchLayout;

  template <class Core>
  TW_FN StreamDispatch(Core& core, const Link& link, const Args& args, TW_GLOBAL void* shared)
      : args_(args),
        placement_(core, link, args, shared),
        streams_(core, link, args.stream, Layout(args, link.size()).stream) {}

  template <class Core>
  TW_FN Step step(Core& core) {
    switch (phase_) {
      case Phase::kAnnounce:
        if (const Step step = placement_.announce(core); step != Step::kDone) return step;
        if (placement_.disagreed()) return placement_.finish(core, Outcome::kDisagreed);
        if (!place(core)) return placement_.finish(core, Outcome::kNeedsRoom);
        placement_.number(core);
        open(core);
        phase_ = Phase::kShareRoutes;
        [[fallthrough]];
      case Phase::kShareRoutes:  // Cores share out chunks otherwise than they did tokens.
        if (!meet(core, Circle::kRank)) return Step::kBlocked;
        phase_ = Phase::kStream;
        [[fallthrough]];
      case Phase::kStream: {
        const bool moved = streams_.sweep(
            core, [&](uint32_t stream, Track& track) { return work(core, stream, track); },
            [&](uint32_t stream) { return pipe(self(), stream - hosts().ranks()); });
        if (streams_.finished()) phase_ = Phase::kLand;
        return moved || streams_.finished() ? Step::kAdvanced : Step::kBlocked;
      }
      case Phase::kLand:
        if (!meet(core, Circle::kHost)) return Step::kBlocked;
        phase_ = Phase::kQuiet;
        [[fallthrough]];
      case Phase::kQuiet:
        if (!streams_.quiet(core)) return Step::kBlocked;
    }
    return placement_.finish(core, Outcome::kDone);
  }

 private:
  enum class Phase : uint8_t { kAnnounce, kShareRoutes, kStream, kLand, kQuiet };

  [[nodiscard]] TW_FN const Hosts& hosts() const { return args_.stream.staging.hosts; }
  [[nodiscard]] TW_FN uint32_t self() const { return placement_.link().rank(); }
  [[nodiscard]] TW_FN uint32_t own_host() const { return hosts().host_of[self()]; }
  template <class Core>
  [[nodiscard]] TW_FN bool meet(Core& core, Circle circle, Place place = TW_HERE) {
    return meetings_.meet(core, placement_.link(), placement_.exchange().sequence(), circle, place);
  }

  [[nodiscard]] TW_FN Pipe pipe(uint32_t owner, uint32_t host) const {
    return Staging::tokens_to(args_.stream.staging, owner, host);
  }

  template <class Core>
  TW_FN bool place(Core& core) {
    return placement_.place(core, [&](auto& lane, uint32_t agent) {
      return Args::kGap + table_bytes(hosts(), args_.layer.top_k, agent, [&](uint32_t rank) {
               return placement_.notice_of(lane, rank).tokens;
             });
    });
  }

  template <class Core>
  [[nodiscard]] TW_FN Party party(Core& core, uint32_t rank) const {
    const DispatchPeer peer = core.load(placement_.peers(core) + rank);
    return {peer.behind + Args::kGap, peer.tokens, peer.has_weights};
  }

  template <class Core>
  TW_FN void open(Core& core) {
    const uint32_t ranks = hosts().ranks();
    streams_.begin(placement_.exchange().sequence());
    for (uint32_t index = 0; index < ranks; ++index) {
      const bool client = index < hosts().clients(self());
      streams_.open(core, index, client ? party(core, hosts().client(self(), index)).tokens : 0,
                    false);
    }
    for (uint32_t host = 0; host < hosts().count; ++host) {
      streams_.open(core, ranks + host, host == own_host() ? 0 : args_.tokens, true);
    }
    if (core.index() != 0) return;
    placement_.publish_counts(core);
    for (uint32_t rank = 0; rank < ranks; ++rank) {
      core.store(args_.parties + rank, party(core, rank));
    }
    core.write_back(args_.parties, ranks * sizeof(Party));
  }

  template <class Core>
  TW_FN bool work(Core& core, uint32_t stream, Track& track) {
    const uint32_t ranks = hosts().ranks();
    if (stream >= ranks) return pack(core, stream - ranks, track);
    const uint32_t owner = hosts().client(self(), stream);
    if (owner != self()) return unpack(core, owner, track);
    // Running ahead would leave the link idle, and read each row from memory twice.
    if (!streams_.has_passed(core, ranks + (own_host() == 0 ? 1 : 0), track)) return false;
    const Range tokens = streams_.tokens_in(track, args_.tokens);
    const TW_GLOBAL Route* routes = own_routes(core, tokens);
    for (uint32_t token = tokens.begin; token < tokens.end; ++token) {
      fan_out(core, args_.x.row(token), routes);
      routes += args_.layer.top_k;
    }
    return true;
  }

  template <class Core>
  TW_FN const TW_GLOBAL Route* own_routes(Core& core, Range tokens) const {
    const size_t top_k = args_.layer.top_k;
    const TW_GLOBAL Route* routes = args_.routes + (tokens.begin * top_k);
    core.invalidate(routes, (tokens.end - tokens.begin) * top_k * sizeof(Route));
    return routes;
  }

  [[nodiscard]] TW_FN bool leads_to(Route route, uint32_t host) const {
    return route.rank < hosts().ranks() && hosts().host_of[route.rank] == host;
  }

  // Returns whether the token has a route to this host. Another host may have written the routes.
  template <class Core>
  TW_FN bool fan_out(Core& core, const TW_GLOBAL char* row, const TW_GLOBAL Route* routes) {
    const TW_GLOBAL DispatchPeer* known = placement_.peers(core);
    return placement_.fan_out(core, row, routes, [&](auto& lane, Route route) {
      return leads_to(route, own_host()) && route.row < lane.load(&known[route.rank].row_count);
    });
  }

  template <class Core>
  TW_FN bool pack(Core& core, uint32_t host, Track& track) {
    const Pipe way = pipe(self(), host);
    if (!streams_.has_room(core, way, track)) return false;
    const Range tokens = streams_.tokens_in(track, args_.tokens);
    const uint32_t top_k = args_.layer.top_k;
    const size_t count = size_t{tokens.end - tokens.begin} * top_k;
    const TokenChunk shape(args_.layer, tokens.end - tokens.begin);
    TW_GLOBAL char* chunk = streams_.vacancy(core, way, track);
    const TW_GLOBAL Route* routes = own_routes(core, tokens);
    core.copy(chunk, routes, count * sizeof(Route));
    if (args_.weights.rows != 0) {
      core.copy(chunk + shape.weights, args_.kept_weights + (size_t{tokens.begin} * top_k),
                count * sizeof(float));
    }
    size_t bytes = shape.rows;
    for (uint32_t token = tokens.begin; token < tokens.end; ++token, routes += top_k) {
      const auto goes = [&](auto& lane, uint32_t slot) {
        return leads_to(lane.load(routes + slot), host);
      };
      if (!any(core, top_k, goes)) continue;
      core.copy(chunk + bytes, args_.x.row(token), args_.layer.row_bytes());
      bytes += args_.layer.row_bytes();
    }
    streams_.commit(core, way, track, bytes);
    return true;
  }

  template <class Core>
  TW_FN bool unpack(Core& core, uint32_t owner, Track& track) {
    const Pipe way = pipe(owner, own_host());
    if (!streams_.arrived(core, way, track)) return false;
    const uint32_t top_k = args_.layer.top_k;
    const Party guest = party(core, owner);
    const Range tokens = streams_.tokens_in(track, guest.tokens);
    const size_t first = size_t{tokens.begin} * top_k;
    const size_t count = size_t{tokens.end - tokens.begin} * top_k;
    const TokenChunk shape(args_.layer, tokens.end - tokens.begin);
    TW_GLOBAL char* chunk = streams_.contents(core, way, track);

    const auto party_of = [&](uint32_t rank) { return party(core, rank); };
    TW_GLOBAL char* table =
        placement_.link().direct(self(), table_of(hosts(), top_k, self(), party_of, owner));
    core.copy(at<Route>(table, 0) + first, chunk, count * sizeof(Route));
    if (guest.has_weights != 0) {
      core.copy(at<float>(table, GuestTable(guest.tokens, top_k).weights) + first,
                chunk + shape.weights, count * sizeof(float));
    }

    core.invalidate(chunk, count * sizeof(Route));
    const TW_GLOBAL char* row = chunk + shape.rows;
    for (size_t route = 0; route < count; route += top_k) {
      if (fan_out(core, row, at<Route>(chunk, 0) + route)) row += args_.layer.row_bytes();
    }
    streams_.credit(core, way, track);
    return true;
  }

  const Args& args_;
  Placement<Link> placement_;
  Streams<Link> streams_;
  Meetings meetings_{args_.stream.staging};
  Phase phase_ = Phase::kAnnounce;
};

}  // namespace tilewire::kernels
