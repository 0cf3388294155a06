#include "mpi_contender.hpp"

#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "harness/pages.hpp"

namespace tilewire::bench {
namespace {

using harness::Pages;

// Messages up to this size are copied through MPI's shared memory with no hand-shake. Open MPI's
// default of 4 KiB is up to twice as slow for small batches. Larger ones are copied once, by the
// kernel.
constexpr size_t kEagerBytes = 160 << 10;
constexpr size_t kLongBurst = 16;  // Messages to one peer.

enum Tag : uint8_t { kSlots, kRows, kSums };

// One use of one of the receiving rank's experts.
struct Slot {
  uint32_t token;
  uint32_t expert;  // Counted from that rank's first.
  float weight;
};

// A rank's slots for one other rank, in token order, and a place in them.
struct SlotList {
  std::vector<Slot> slots;  // Room for a whole batch.
  size_t size = 0;
  size_t next = 0;

  [[nodiscard]] bool has_token_before(size_t end) const {
    return next < size && slots[next].token < end;
  }
  [[nodiscard]] size_t next_token() const { return slots[next].token; }
  // Passes the slots of `token`, and gives each one's index to `visit`.
  template <class Visit>
  size_t take(size_t token, const Visit& visit) {
    const size_t first = next;
    for (; next < size && slots[next].token == token; ++next) visit(next);
    return next - first;
  }
  bool skip(size_t token) {
    return take(token, [](size_t) {}) > 0;
  }
  [[nodiscard]] size_t count_tokens() const {
    size_t count = 0;
    for (size_t i = 0; i < size; ++i)
      count += i == 0 || slots[i].token != slots[i - 1].token ? 1 : 0;
    return count;
  }
};

struct Peer {
  SlotList sent;
  SlotList received;
  std::vector<size_t> offsets;  // Of each received slot's row.
  bool far = false;             // on another host
  bool sends_all = false;       // This rank sends its whole batch, unpacked.
  bool receives_all = false;
  size_t piece = 0;                 // The next to arrive in a dispatch.
  std::vector<MPI_Request> window;  // The receives of those after it.
  std::byte* outbox = nullptr;
  std::byte* inbox = nullptr;
  std::byte* cursor = nullptr;
};

class Mpi final : public harness::Contender {
 public:
  Mpi(const harness::Setup& setup, Pieces pieces)
      : shape_(setup.shape),
        tokens_(shape_.tokens),
        row_bytes_(shape_.row_bytes()),
        rank_(setup.world.rank()),
        ranks_(setup.world.size()),
        ranks_per_core_(setup.ranks_per_core),
        joined_(pieces.dispatch_bytes == kJoined),
        spares_link_(pieces.spares_link),
        dispatch_tokens_(piece_tokens(pieces.dispatch_bytes)),
        combine_tokens_(piece_tokens(pieces.combine_bytes)),
        window_(dispatch_tokens_ * row_bytes_ <= kEagerBytes ? count_pieces(dispatch_tokens_) : 1),
        rows_(setup.max_rows * row_bytes_),
        answers_(setup.max_rows * row_bytes_),
        boxes_(2 * box_bytes() * (ranks_ - 1)),
        peers_(ranks_),
        owner_(shape_.num_experts),
        counts_(shape_.first_expert(rank_ + 1, ranks_) - shape_.first_expert(rank_, ranks_)),
        next_row_(counts_.size()),
        targets_(shape_.top_k + ranks_),
        terms_(shape_.top_k + ranks_),
        statuses_(ranks_) {
    for (int rank = 0; rank < ranks_; ++rank) {
      const int64_t first = shape_.first_expert(rank, ranks_);
      for (int64_t expert = first; expert < shape_.first_expert(rank + 1, ranks_); ++expert) {
        owner_[expert] = {rank, static_cast<uint32_t>(expert - first)};
      }
      Peer& peer = peers_[rank];
      peer.far = setup.hosts[rank] != setup.hosts[rank_];
      peer.sent.slots.resize(shape_.slots());
      peer.received.slots.resize(shape_.slots());
      peer.offsets.resize(shape_.slots());
      peer.window.assign(window_, MPI_REQUEST_NULL);
    }
    // Starting after itself, each rank serves the others in a different order.
    for (int step = 1; step < ranks_; ++step) {
      others_.push_back((rank_ + step) % ranks_);
      Peer& peer = peers_[others_.back()];
      peer.outbox = boxes_.data() + (2 * box_bytes() * (step - 1));
      peer.inbox = peer.outbox + box_bytes();
    }
    for (auto& requests : receives_) requests.assign(ranks_, MPI_REQUEST_NULL);
    for (auto& requests : sends_) requests.reserve((tokens_ + 1) * ranks_);
  }

  harness::Delivery dispatch(const harness::Inputs& inputs) override {
    if (joined_) {
      dispatch_joined(inputs);
    } else {
      dispatch_in_pieces(inputs);
    }
    conclude(dispatch_tokens_);
    return {rows_.data(), counts_.data()};
  }

  // A pipeline over two halves of the boxes: one piece's partial sums travel while the piece before
  // it is finished. The sums read only this rank's memory, and hints of the next rows gain nothing.
  void combine(std::byte* out) override {
    for (Peer& peer : peers_) peer.sent.next = peer.received.next = 0;
    const size_t pieces = count_pieces(combine_tokens_);
    for (size_t piece = 0; piece <= pieces; ++piece) {
      if (piece < pieces) send_partial_sums(piece);
      if (piece > 0) finish_sums(piece - 1, out);
    }
    conclude(combine_tokens_);
  }

  [[nodiscard]] std::byte* answers() const override { return answers_.data(); }

 private:
  using Requests = std::vector<MPI_Request>;
  struct Owner {
    int rank;
    uint32_t expert;
  };

  // Pieces of equal size.
  [[nodiscard]] size_t piece_tokens(size_t bytes) const {
    const size_t pieces = (((tokens_ * row_bytes_) - 1) / bytes) + 1;
    return (tokens_ + pieces - 1) / pieces;
  }
  [[nodiscard]] size_t count_pieces(size_t tokens_each) const {
    return (tokens_ + tokens_each - 1) / tokens_each;
  }
  [[nodiscard]] std::byte* inbox_of(const Peer& peer, size_t piece) const {
    return peer.inbox + (piece % window_ * dispatch_tokens_ * row_bytes_);
  }
  [[nodiscard]] size_t box_bytes() const {
    const size_t rows =
        std::max(count_pieces(dispatch_tokens_) * dispatch_tokens_, 2 * combine_tokens_);
    const size_t bytes = (rows * row_bytes_) + (shape_.slots() * sizeof(Slot)) + sizeof(size_t);
    return (bytes + 63) / 64 * 64;
  }
  // Packing costs a copy of each needed row, which only pays if it saves moving many others.
  // Over a link that is the limit, it pays if it saves any.
  [[nodiscard]] bool goes_unpacked(const Peer& peer, const SlotList& list) const {
    if (peer.far && spares_link_) return list.count_tokens() == tokens_;
    return 3 * list.count_tokens() >= 2 * tokens_;
  }

  static void send(const void* data, size_t bytes, int rank, Tag tag, Requests& requests) {
    MPI_Isend(data, static_cast<int>(bytes), MPI_BYTE, rank, tag, MPI_COMM_WORLD,
              &requests.emplace_back());
  }
  static void receive(void* data, size_t bytes, int rank, Tag tag, MPI_Request& request) {
    MPI_Irecv(data, static_cast<int>(bytes), MPI_BYTE, rank, tag, MPI_COMM_WORLD, &request);
  }
  static int wait_any(Requests& requests) {
    int index = MPI_UNDEFINED;
    MPI_Waitany(static_cast<int>(requests.size()), requests.data(), &index, MPI_STATUS_IGNORE);
    return index;
  }
  static void finish(Requests& requests) {
    MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
    requests.clear();
  }

  // The slots go first, so that a rank can lay out its rows and copy its own tokens while the
  // others' are on their way. Receives have room for anything, so no counts are exchanged.
  void dispatch_in_pieces(const harness::Inputs& inputs) {
    auto& [slot_receives, row_receives] = receives_;
    for (const int rank : others_) {
      Peer& peer = peers_[rank];
      receive(peer.received.slots.data(), shape_.slots() * sizeof(Slot), rank, kSlots,
              slot_receives[rank]);
      for (size_t piece = 0; piece < window_; ++piece) receive_rows(rank, piece);
      row_receives[rank] = std::exchange(peer.window.front(), MPI_REQUEST_NULL);
      peer.piece = 0;
    }
    sort_slots(inputs);
    for (const int rank : others_) {
      const SlotList& sent = peers_[rank].sent;
      send(sent.slots.data(), sent.size * sizeof(Slot), rank, kSlots, sends_[0]);
    }
    send_rows(inputs.x);
    MPI_Waitall(ranks_, slot_receives.data(), statuses_.data());
    for (const int rank : others_) {
      Peer& peer = peers_[rank];
      peer.received.size = bytes_from(rank) / sizeof(Slot);
      peer.receives_all = goes_unpacked(peer, peer.received);
    }
    lay_out();

    fan_out(peers_[rank_], inputs.x, 0, tokens_);
    for (int rank = wait_any(row_receives); rank != MPI_UNDEFINED; rank = wait_any(row_receives)) {
      Peer& peer = peers_[rank];
      const size_t piece = peer.piece++;
      fan_out(peer, inbox_of(peer, piece), piece * dispatch_tokens_,
              (piece + 1) * dispatch_tokens_);
      receive_rows(rank, piece + window_);
      row_receives[rank] = std::exchange(peer.window[peer.piece % window_], MPI_REQUEST_NULL);
    }
  }

  // One message to each peer: packed rows, then their slots, then the number of those.
  void dispatch_joined(const harness::Inputs& inputs) {
    Requests& receives = receives_[0];
    for (const int rank : others_)
      receive(peers_[rank].inbox, box_bytes(), rank, kRows, receives[rank]);
    sort_slots(inputs);
    pack(inputs.x, 0, tokens_, plan_packing());
    for (const int rank : others_) {
      const Peer& peer = peers_[rank];
      void* end = mempcpy(peer.cursor, peer.sent.slots.data(), peer.sent.size * sizeof(Slot));
      end = mempcpy(end, &peer.sent.size, sizeof(size_t));
      send(peer.outbox, static_cast<std::byte*>(end) - peer.outbox, rank, kRows, sends_[0]);
    }
    MPI_Waitall(ranks_, receives.data(), statuses_.data());
    for (const int rank : others_) {
      SlotList& list = peers_[rank].received;
      const std::byte* end = peers_[rank].inbox + bytes_from(rank) - sizeof(size_t);
      std::memcpy(&list.size, end, sizeof(size_t));
      std::memcpy(list.slots.data(), end - (list.size * sizeof(Slot)), list.size * sizeof(Slot));
    }
    lay_out();
    fan_out(peers_[rank_], inputs.x, 0, tokens_);
    for (const int rank : others_) fan_out(peers_[rank], peers_[rank].inbox, 0, tokens_);
  }

  void conclude(size_t tokens_each) {
    for (auto& requests : sends_) finish(requests);
    tw_rows_drain();
    // After a long burst, Open MPI may still hold back a reply that a peer waits for, and it sends
    // that only during a call.
    if (count_pieces(tokens_each) > kLongBurst) MPI_Barrier(MPI_COMM_WORLD);
  }

  [[nodiscard]] size_t bytes_from(int rank) const {
    int bytes = 0;
    MPI_Get_count(&statuses_[rank], MPI_BYTE, &bytes);
    return bytes;
  }

  void receive_rows(int rank, size_t piece) {
    if (piece * dispatch_tokens_ >= tokens_) return;
    Peer& peer = peers_[rank];
    receive(inbox_of(peer, piece), dispatch_tokens_ * row_bytes_, rank, kRows,
            peer.window[piece % window_]);
  }

  void sort_slots(const harness::Inputs& inputs) {
    for (Peer& peer : peers_) peer.sent.size = peer.sent.next = peer.received.next = 0;
    size_t slot = 0;
    for (uint32_t token = 0; token < tokens_; ++token) {
      for (int64_t k = 0; k < shape_.top_k; ++k, ++slot) {
        if (inputs.ids[slot] < 0) continue;
        const Owner owner = owner_[inputs.ids[slot]];
        SlotList& sent = peers_[owner.rank].sent;
        sent.slots[sent.size++] = {token, owner.expert, inputs.weights[slot]};
      }
    }
    std::swap(peers_[rank_].sent, peers_[rank_].received);
  }

  // Decides which peers get packed rows, and gives the bytes of those.
  size_t plan_packing() {
    size_t packed_bytes = 0;
    for (const int rank : others_) {
      Peer& peer = peers_[rank];
      peer.sends_all = !joined_ && goes_unpacked(peer, peer.sent);
      if (!peer.sends_all) packed_bytes += peer.sent.count_tokens() * row_bytes_;
    }
    return packed_bytes;
  }

  void send_rows(const std::byte* x) {
    const size_t packed_bytes = plan_packing();
    for (size_t begin = 0; begin < tokens_; begin += dispatch_tokens_) {
      const size_t end = std::min(begin + dispatch_tokens_, tokens_);
      const size_t start = begin * row_bytes_;
      if (packed_bytes > 0) pack(x, begin, end, packed_bytes);
      for (const int rank : others_) {
        const Peer& peer = peers_[rank];
        const std::byte* data = (peer.sends_all ? x : peer.outbox) + start;
        size_t bytes = (end - begin) * row_bytes_;
        if (!peer.sends_all) bytes = packed_bytes > 0 ? peer.cursor - data : 0;
        send(data, bytes, rank, kRows, sends_[0]);
      }
    }
  }

  // Reads each token once, however many ranks need it.
  void pack(const std::byte* x, size_t begin, size_t end, size_t packed_bytes) {
    const size_t batch_bytes = (packed_bytes + (tokens_ * row_bytes_)) * ranks_per_core_;
    for (const int rank : others_) peers_[rank].cursor = peers_[rank].outbox + (begin * row_bytes_);
    for (size_t token = begin; token < end; ++token) {
      size_t count = 0;
      for (const int rank : others_) {
        Peer& peer = peers_[rank];
        if (!peer.sends_all && peer.sent.skip(token)) targets_[count++] = advance(peer.cursor);
      }
      tw_rows_copy(targets_.data(), count, x + (token * row_bytes_), row_bytes_, batch_bytes);
    }
    tw_rows_drain();
  }

  void lay_out() {
    peers_[rank_].receives_all = true;
    std::ranges::fill(counts_, 0);
    size_t rows = 0;
    for (const Peer& peer : peers_) {
      for (size_t i = 0; i < peer.received.size; ++i) ++counts_[peer.received.slots[i].expert];
      rows += peer.received.size;
    }
    std::exclusive_scan(counts_.begin(), counts_.end(), next_row_.begin(), int64_t{0});
    for (Peer& peer : peers_) {
      for (size_t i = 0; i < peer.received.size; ++i) {
        peer.offsets[i] = next_row_[peer.received.slots[i].expert]++ * row_bytes_;
      }
    }
    batch_bytes_ = (rows + tokens_) * row_bytes_ * ranks_per_core_;
  }

  // Copies the peer's tokens from `begin` to `end`, which start at `source`, to their rows.
  void fan_out(Peer& peer, const std::byte* source, size_t begin, size_t end) {
    for (size_t packed = 0; peer.received.has_token_before(end); ++packed) {
      const size_t token = peer.received.next_token();
      void** target = targets_.data();
      const size_t count =
          peer.received.take(token, [&](size_t i) { *target++ = rows_.data() + peer.offsets[i]; });
      const size_t row = peer.receives_all ? token - begin : packed;
      tw_rows_copy(targets_.data(), count, source + (row * row_bytes_), row_bytes_, batch_bytes_);
    }
  }

  // Puts this rank's answers to one of the peer's tokens at the start of terms_.
  size_t collect_terms(Peer& peer, size_t token) {
    tw_term* term = terms_.data();
    return peer.received.take(token, [&](size_t i) {
      *term++ = {answers_.data() + peer.offsets[i], peer.received.slots[i].weight, shape_.dtype};
    });
  }

  void send_partial_sums(size_t piece) {
    const size_t piece_bytes = combine_tokens_ * row_bytes_;
    const size_t half = piece % 2;
    for (const int rank : others_) {
      receive(peers_[rank].inbox + (half * piece_bytes), piece_bytes, rank, kSums,
              receives_[half][rank]);
    }
    finish(sends_[half]);
    for (const int rank : others_) {
      Peer& peer = peers_[rank];
      std::byte* const sums = peer.outbox + (half * piece_bytes);
      std::byte* cursor = sums;
      while (peer.received.has_token_before((piece + 1) * combine_tokens_)) {
        const size_t count = collect_terms(peer, peer.received.next_token());
        // These are read again at once, so the batch that decides on caching is this piece.
        tw_rows_sum(advance(cursor), shape_.dtype, terms_.data(), count, shape_.hidden,
                    batch_bytes_ / tokens_ * combine_tokens_, nullptr, 0);
      }
      tw_rows_drain();
      send(sums, cursor - sums, rank, kSums, sends_[half]);
    }
  }

  // One pass adds a token's local answers and the other ranks' partial sums.
  void finish_sums(size_t piece, std::byte* out) {
    const size_t half = piece % 2;
    MPI_Waitall(ranks_, receives_[half].data(), MPI_STATUSES_IGNORE);
    for (const int rank : others_) {
      peers_[rank].cursor = peers_[rank].inbox + (half * combine_tokens_ * row_bytes_);
    }
    const size_t end = std::min((piece + 1) * combine_tokens_, tokens_);
    for (size_t token = piece * combine_tokens_; token < end; ++token) {
      size_t count = collect_terms(peers_[rank_], token);
      for (const int rank : others_) {
        Peer& peer = peers_[rank];
        if (peer.sent.skip(token)) terms_[count++] = {advance(peer.cursor), 1.0F, shape_.dtype};
      }
      tw_rows_sum(out + (token * row_bytes_), shape_.dtype, terms_.data(), count, shape_.hidden,
                  batch_bytes_, nullptr, 0);
    }
  }

  std::byte* advance(std::byte*& cursor) const {
    return std::exchange(cursor, cursor + row_bytes_);
  }

  harness::Shape shape_;
  size_t tokens_;
  size_t row_bytes_;
  int rank_;
  int ranks_;
  size_t ranks_per_core_;
  bool joined_;
  bool spares_link_;
  size_t dispatch_tokens_;  // In one piece.
  size_t combine_tokens_;
  // Pieces that one peer's dispatch has receives for. Eager ones come unasked and would be copied
  // once more if they found none. Others wait, so one buffer serves them all and stays in the
  // cache.
  size_t window_;
  Pages rows_;
  Pages answers_;
  Pages boxes_;
  std::vector<Peer> peers_;  // By rank, this one included.
  std::vector<int> others_;
  std::vector<Owner> owner_;  // By expert.
  std::vector<int64_t> counts_;
  std::vector<int64_t> next_row_;
  size_t batch_bytes_ = 0;
  std::vector<void*> targets_;
  std::vector<tw_term> terms_;
  std::array<Requests, 2> sends_;
  std::array<Requests, 2> receives_;  // By rank.
  std::vector<MPI_Status> statuses_;
};

}  // namespace

void start_mpi() {
  const auto suggest = [](const std::string& name, size_t value) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no thread has started yet
    setenv(("OMPI_MCA_btl_" + name).c_str(), std::to_string(value).c_str(), /*replace=*/0);
  };
  // Open MPI 4 calls its shared-memory transport "vader", and 5 calls it "sm".
  const std::string transport = OMPI_MAJOR_VERSION < 5 ? "vader" : "sm";
  for (const char* limit : {"_eager_limit", "_rndv_eager_limit", "_max_send_size"}) {
    suggest(transport + limit, kEagerBytes + 256);  // With room for the header.
    suggest(std::string("tcp") + limit, kEagerBytes + 256);
  }
  suggest(transport + "_segment_size", 64 << 20);
  MPI_Init(nullptr, nullptr);
}

harness::Entrant mpi_entrant(Pieces pieces) {
  return {"mpi",
          [pieces](const harness::Setup& setup) { return std::make_unique<Mpi>(setup, pieces); }};
}

}  // namespace tilewire::bench
