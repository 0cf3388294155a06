// Chunks of tokens on their way through pipes, and the cores that move them.
//
// *Workers* fill and empty slots. *Senders* pass filled slots to their own queue pairs. With no
// senders, core 0 sends too. A slot keeps its worker and its sender for a whole call, so each of
// its words has one writer, who takes its chunks in order.
//
// The first chunk of each slot needs no credit, and the last gives none.
#pragma once

#include "tilewire/kernels/blocks.hpp"
#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/meetings.hpp"
#include "tilewire/kernels/queue_pair.hpp"
#include "tilewire/kernels/routes.hpp"
#include "tilewire/kernels/staging.hpp"

namespace tilewire::kernels {

struct StreamArgs {
  StagingView staging;
  uint32_t chunk_tokens;  // equal on all ranks
  uint32_t senders;       // At most this many of the rank's cores, and never all.
  tw_queue_view queues;   // one for each of them, and at least one
};

// How far one core has come with its slots of one stream.
struct Track {
  uint32_t chunk;
  uint32_t chunks;
  uint32_t deal;  // The slots of all streams are dealt to the cores in turn, this one's from here.
  // What the chunk last waited for, if anything. Polling that is cheaper than trying the chunk.
  const TW_GLOBAL uint64_t* word;
  uint64_t tag;
  uint32_t writer;  // its rank
};

struct StreamLayout {
  // `framed`: slots that cross a link hold blocks.
  TW_FN StreamLayout(Packer& scratch, const StreamArgs& args, uint32_t streams, bool framed)
      : work(scratch.place<Track>(streams)),
        sends(scratch.place<Track>(streams)),
        flag(scratch.place<blocks::Flag>(1)),
        payload(scratch.place<char>(framed ? args.staging.slot_bytes : 0)),
        streams(streams),
        framed(framed) {}

  size_t work, sends, flag, payload;
  uint32_t streams;
  bool framed;
};

template <class Link>
class Streams {
 public:
  template <class Core>
  TW_FN Streams(Core& core, const Link& link, const StreamArgs& args, const StreamLayout& layout)
      : link_(link), args_(args), layout_(layout) {
    const uint32_t senders = smaller(args.senders, core.count() - 1);
    workers_ = {core.index(), core.count() - senders};
    senders_ = senders == 0 ? Role{core.index(), 1} : Role{core.index() - workers_.count, senders};
    if (senders_.mine()) queue_ = QueuePair(args.queues, senders_.index);
  }

  // A core's place among those that do one thing. If it does not, `index` is out of range.
  struct Role {
    uint32_t index;
    uint32_t count;
    uint32_t dealt = 0;  // slots

    [[nodiscard]] TW_FN bool mine() const { return index < count; }
  };

  [[nodiscard]] TW_FN Role senders() const { return senders_; }

  // Comes first. `sequence` is that of the call's latest exchange.
  TW_FN void begin(uint64_t sequence) { sequence_ = sequence; }

  // Comes once for each stream, in the same order on all cores. `tokens` are its owner's, or 0 if
  // this rank has no part in it.
  template <class Core>
  TW_FN void open(Core& core, uint32_t stream, uint32_t tokens, bool sent) {
    const auto chunks =
        static_cast<uint32_t>((uint64_t{tokens} + args_.chunk_tokens - 1) / args_.chunk_tokens);
    deal(core, workers_, at<Track>(core.scratch(), layout_.work) + stream, chunks);
    deal(core, senders_, at<Track>(core.scratch(), layout_.sends) + stream, sent ? chunks : 0);
  }

  [[nodiscard]] TW_FN Range tokens_in(const Track& track, uint32_t tokens) const {
    const uint32_t begin = track.chunk * args_.chunk_tokens;
    return {begin, begin + smaller(args_.chunk_tokens, tokens - begin)};
  }

  // Offers this core's next chunk of each stream to `work(stream, track)`, which does all of it or,
  // returning false, nothing. What is filled goes out at once, through `pipe_of(stream)`. Returns
  // whether anything moved.
  template <class Core, class Work, class PipeOf>
  TW_FN bool sweep(Core& core, Work work, PipeOf pipe_of) {
    const auto send = [&](uint32_t stream, Track& track) {
      return forward(core, pipe_of(stream), track);
    };
    bool moved = false;
    uint32_t awaited = kNoRank;
    for (uint32_t stream = 0; stream < layout_.streams; ++stream) {
      if (workers_.mine() && attempt(core, workers_, layout_.work, stream, work, awaited))
        moved = true;
      if (!senders_.mine()) continue;
      while (attempt(core, senders_, layout_.sends, stream, send, awaited)) moved = true;
      // A core that also works will be away for long; one that only sends rings for a batch.
      if (workers_.mine() || stream + 1 == layout_.streams) queue_.ring(core);
    }
    pay(core);
    if (!moved) note_awaited(core, link_, awaited);
    return moved;
  }

  // Whether this core has done all its chunks of `stream` up to that of `track`.
  template <class Core>
  [[nodiscard]] TW_FN bool has_passed(Core& core, uint32_t stream, const Track& track) const {
    return core.load(&at<Track>(core.scratch(), layout_.work)[stream].chunk) > track.chunk;
  }

  [[nodiscard]] TW_FN bool finished() const { return unfinished_ == 0; }

  // Whether all that this core has sent has left. A kernel must not end before.
  template <class Core>
  [[nodiscard]] TW_FN bool quiet(Core& core) {
    return !senders_.mine() || queue_.quiet(core);
  }

  // ---- At a pipe's source

  template <class Core>
  [[nodiscard]] TW_FN bool has_room(Core& core, const Pipe& pipe, Track& track) const {
    if (track.chunk < depth()) return true;
    const uint64_t before = tag(track.chunk - depth());
    // Pairs with the signal in credit: the target has read the slot, so the link is done with it.
    if (!await(core, track, pipe.target, word(pipe.credits + (slot(track) * kLineBytes)), before))
      return false;
    // Pairs with the signal in forward. An empty chunk is credited without being sent.
    return pipe.direct ||
           await(core, track, pipe.source, word(pipe.out, track, Staging::kTaken), before);
  }

  // Where to write the chunk.
  template <class Core>
  [[nodiscard]] TW_FN TW_GLOBAL char* vacancy(Core& core, const Pipe& pipe,
                                              const Track& track) const {
    if (pipe.direct) return link_.direct(pipe.target, data(pipe.in, track));
    return layout_.framed ? at<char>(core.scratch(), layout_.payload) : own(pipe.out, track);
  }

  // A chunk of no bytes is not sent, and its target must not wait for it.
  template <class Core>
  TW_FN void commit(Core& core, const Pipe& pipe, const Track& track, size_t bytes) const {
    if (pipe.direct) {
      signal(core, pipe.target, words(pipe.in, track) + Staging::kFilled, tag(track.chunk));
      return;
    }
    if (layout_.framed) {
      bytes = blocks::framed_bytes(bytes);
      auto* flag = at<blocks::Flag>(core.scratch(), layout_.flag);
      core.store(flag, blocks::Flag{tag(track.chunk), bytes, {}});
      blocks::frame(core, own(pipe.out, track), bytes, vacancy(core, pipe, track), flag);
    }
    link_.mark(core, pipe.source, words(pipe.out, track) + Staging::kLength, bytes);
    signal(core, pipe.source, words(pipe.out, track) + Staging::kFilled, tag(track.chunk));
  }

  // ---- At a pipe's target

  template <class Core>
  [[nodiscard]] TW_FN bool arrived(Core& core, const Pipe& pipe, Track& track) const {
    // Pairs with the signal in commit, or with the word of the write in forward.
    if (pipe.direct || !layout_.framed)
      return await(core, track, pipe.source, word(pipe.in, track, Staging::kFilled),
                   tag(track.chunk));
    TW_GLOBAL char* message = own(pipe.in, track);
    size_t count = 1;
    for (size_t block = 0; block < count; ++block) {
      // Pairs with the link's delivery of that block.
      if (!await(core, track, pipe.source, &blocks::flag(message, block)->tag, tag(track.chunk)))
        return false;
      if (block == 0) count = framed_length(core, message) / blocks::kBytes;
    }
    return true;
  }

  // What has arrived. Blocks are first stripped of their flags, into this rank's lane `spare`.
  template <class Core>
  [[nodiscard]] TW_FN TW_GLOBAL char* contents(Core& core, const Pipe& pipe, const Track& track,
                                               StagingLane spare = {}) const {
    TW_GLOBAL char* message = own(pipe.in, track);
    if (pipe.direct || !layout_.framed) return message;
    blocks::unframe(core, own(spare, track), message, framed_length(core, message));
    core.drain();
    return own(spare, track);
  }

  // Follows each chunk, empty or not, once this core has read it.
  template <class Core>
  TW_FN void credit(Core& core, const Pipe& pipe, const Track& track) {
    if (track.chunk + depth() >= track.chunks) return;
    const Credit due{pipe.source, pipe.credits + (slot(track) * kLineBytes), tag(track.chunk)};
    if (link_.maps(due.rank)) {
      signal(core, due.rank, due.offset, due.tag);
      return;
    }
    // A message of its own is dear, so it may wait until the sweep's end for a chunk to go with.
    pay(core);
    core.drain();
    link_.mark(core, due.rank, due.offset, due.tag);
    owed_ = due;
  }

 private:
  struct Credit {
    uint32_t rank = kNoRank;
    size_t offset = 0;
    uint64_t tag = 0;
  };

  template <class Core>
  TW_FN void pay(Core& core) {
    if (owed_.rank != kNoRank) signal(core, owed_.rank, owed_.offset, owed_.tag);
    owed_ = {};
  }

  [[nodiscard]] TW_FN uint32_t depth() const { return args_.staging.depth; }
  [[nodiscard]] TW_FN uint32_t slot(const Track& track) const { return track.chunk % depth(); }
  [[nodiscard]] TW_FN uint64_t tag(uint32_t chunk) const {
    return args_.staging.tag(sequence_, chunk);
  }

  [[nodiscard]] TW_FN size_t data(StagingLane lane, const Track& track) const {
    return lane.data + (slot(track) * args_.staging.slot_bytes);
  }
  [[nodiscard]] TW_FN size_t words(StagingLane lane, const Track& track) const {
    return lane.words + (slot(track) * Staging::kSlotWordBytes);
  }

  // These three are in this rank's arena.
  [[nodiscard]] TW_FN TW_GLOBAL char* own(StagingLane lane, const Track& track) const {
    return link_.direct(link_.rank(), data(lane, track));
  }
  [[nodiscard]] TW_FN const TW_GLOBAL uint64_t* word(size_t offset) const {
    return link_.template direct<uint64_t>(link_.rank(), offset);
  }
  [[nodiscard]] TW_FN const TW_GLOBAL uint64_t* word(StagingLane lane, const Track& track,
                                                     size_t which) const {
    return word(words(lane, track) + which);
  }

  template <class Core>
  TW_FN void signal(Core& core, uint32_t rank, size_t offset, uint64_t value) const {
    signal_and_wake(core, link_, rank, offset, value);
  }

  template <class Core>
  TW_FN static bool await(Core& core, Track& track, uint32_t writer, const TW_GLOBAL uint64_t* word,
                          uint64_t tag, Place place = TW_HERE) {
    track.word = word;
    track.tag = tag;
    track.writer = writer;
    return core.reached(word, tag, place);
  }

  // Another host wrote it, so it is held to the slot.
  template <class Core>
  [[nodiscard]] TW_FN size_t framed_length(Core& core, TW_GLOBAL char* message) const {
    // Pairs with nothing: it came in the same block as the tag.
    return smaller<size_t>(core.acquire(&blocks::flag(message, 0)->length),
                           args_.staging.slot_bytes);
  }

  // The first chunk, from `chunk` on, whose slot is this core's in `role`.
  [[nodiscard]] TW_FN Track seek(Role role, uint32_t chunk, uint32_t chunks, uint32_t deal) const {
    const uint32_t end = smaller(chunk + depth(), chunks);
    while (chunk < end && (deal + (chunk % depth())) % role.count != role.index) ++chunk;
    return {chunk < end ? chunk : chunks, chunks, deal, nullptr, 0, kNoRank};
  }

  template <class Core>
  TW_FN void deal(Core& core, Role& role, TW_GLOBAL Track* kept, uint32_t chunks) {
    const Track track = seek(role, 0, chunks, role.dealt);
    role.dealt += smaller(chunks, depth());
    core.store(kept, track);
    if (track.chunk < track.chunks) ++unfinished_;
  }

  template <class Core, class Action>
  TW_FN bool attempt(Core& core, Role role, size_t tracks, uint32_t stream, Action& action,
                     uint32_t& awaited) {
    TW_GLOBAL Track* kept = at<Track>(core.scratch(), tracks) + stream;
    Track track = core.load(kept);
    if (track.chunk == track.chunks) return false;
    // Only a hint, which pairs with nothing: `action` waits for itself.
    const bool vain = track.word != nullptr && core.acquire(track.word) < track.tag;
    const bool done = !vain && action(stream, track);
    if (!done && track.writer != kNoRank && track.writer != link_.rank()) awaited = track.writer;
    if (done) track = seek(role, track.chunk + 1, track.chunks, track.deal);
    core.store(kept, track);
    if (track.chunk == track.chunks) --unfinished_;
    return done;
  }

  template <class Core>
  TW_FN bool forward(Core& core, const Pipe& pipe, Track& track) {
    const uint64_t own_tag = tag(track.chunk);
    // Both pair with the signal in commit.
    if (!await(core, track, pipe.source, word(pipe.out, track, Staging::kFilled), own_tag))
      return false;
    const size_t bytes = core.acquire(word(pipe.out, track, Staging::kLength));
    RemoteWrite write{pipe.target, data(pipe.in, track), own(pipe.out, track), bytes};
    if (!layout_.framed) {
      write.word = words(pipe.in, track) + Staging::kFilled;
      write.value = own_tag;
    }
    if (bytes != 0 && !queue_.post(core, write)) return false;
    if (bytes != 0 && write.word != kNoWord && owed_.rank == pipe.target) owed_ = {};
    signal(core, pipe.source, words(pipe.out, track) + Staging::kTaken, own_tag);
    return true;
  }

  Link link_;
  const StreamArgs& args_;
  StreamLayout layout_;
  Role workers_{};
  Role senders_{};
  QueuePair queue_;
  Credit owed_;  // marked, but not sure to leave
  uint64_t sequence_ = 0;
  uint32_t unfinished_ = 0;  // tracks
};

}  // namespace tilewire::kernels
