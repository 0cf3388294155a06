// Gathers a rank's operations into messages, and keeps each until it has left.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "base/network.hpp"
#include "transports/ucx/module/message.hpp"
#include "transports/ucx/module/pool.hpp"

namespace tilewire::ucx {

// For one thread at a time, but for the backlogs.
class Outbox {
 public:
  struct Loan {
    Network::Lender* lender = nullptr;
    size_t pieces = 0;
  };

  // A message, from when it is opened until it is recycled.
  struct Parcel {
    void* context = nullptr;  // the Owner's, while it carries this
    uint32_t peer = 0;
    Header header;
    const char* data = nullptr;  // `buffer`, unless it is on loan
    size_t bytes = 0;
    Loan* loan = nullptr;
    size_t backlog = 0;
    Parcel* next = nullptr;  // among the held
    std::unique_ptr<std::array<char, kMostDataBytes>> buffer;
  };

  enum class Fate : uint8_t {
    kGone,     // It has left, or never will.
    kCarried,  // The Owner will recycle() it.
    kHeld,     // It and all later ones to its peer wait for retry().
  };

  class Owner {
   public:
    // May close() the peer.
    virtual Fate offer(Parcel& parcel) = 0;

   protected:
    ~Owner() = default;
  };

  Outbox(Owner& owner, const Digest& key, uint32_t rank, uint32_t ranks)
      : owner_(owner), key_(key), rank_(rank), lanes_(ranks) {}

  // A loan stays open until settle(), so that it outlasts a failure in lend().
  Loan& open_loan(Network::Lender& lender) { return loans_.take() = {&lender, 1}; }
  void settle(Loan& loan) {
    if (--loan.pieces != 0) return;
    loan.lender->take_back();
    loans_.give_back(loan);
  }

  void lend(const Network::Write& write, Loan& loan) {
    const Lane& lane = lanes_[write.peer];
    size_t done = 0;
    do {
      // Marks that are waiting go along, which saves a message.
      if (lane.open != nullptr && lane.open->bytes != 0) send(write.peer);
      const size_t bytes = std::min(write.bytes - done, kMostDataBytes);
      Parcel& parcel =
          append(write.peer, {Verb::kPut, static_cast<uint32_t>(bytes), write.offset + done});
      parcel.data = static_cast<const char*>(write.source) + done;
      parcel.bytes = bytes;
      parcel.loan = &loan;
      ++loan.pieces;
      done += bytes;
    } while (done < write.bytes);
    if (write.word != Network::kNoWord) {
      append(write.peer, {Verb::kSignal, 0, write.word, write.value});
    }
    send(write.peer);
  }

  Parcel& append(uint32_t peer, const Operation& operation) {
    Lane& lane = lanes_[peer];
    if (lane.open != nullptr && lane.open->header.count == lane.open->header.operations.size()) {
      send(peer);
    }
    if (lane.open == nullptr) {
      Parcel& fresh = parcels_.take();
      fresh.peer = peer;
      fresh.header.key = key_;
      fresh.header.source = rank_;
      fresh.header.count = 0;
      fresh.header.number = lane.messages++;
      fresh.bytes = 0;
      fresh.next = nullptr;
      lane.open = &fresh;
    }
    if (operation.verb != Verb::kAnswer) lane.sent = lane.messages;
    Header& header = lane.open->header;
    header.operations[header.count++] = operation;
    return *lane.open;
  }

  // Appends an operation with a copy of its payload.
  void pack(uint32_t peer, const Operation& operation, const char* payload) {
    const Lane& lane = lanes_[peer];
    if (lane.open != nullptr && lane.open->bytes + operation.bytes > kMostDataBytes) send(peer);
    Parcel* parcel = lane.open;
    Operation* last = parcel ? &parcel->header.operations[parcel->header.count - 1] : nullptr;
    if (last != nullptr && last->verb == Verb::kPut && operation.verb == Verb::kPut &&
        last->offset + last->bytes == operation.offset) {
      last->bytes += operation.bytes;
    } else {
      parcel = &append(peer, operation);
    }
    if (!parcel->buffer) {
      parcel->buffer = std::make_unique_for_overwrite<std::array<char, kMostDataBytes>>();
    }
    parcel->data = parcel->buffer->data();
    std::copy_n(payload, operation.bytes, parcel->buffer->data() + parcel->bytes);
    parcel->bytes += operation.bytes;
    if (parcel->bytes == kMostDataBytes) send(peer);
  }

  // Sends the open parcel, if there is one.
  void send(uint32_t peer) {
    Lane& lane = lanes_[peer];
    if (lane.open == nullptr) return;
    Parcel& parcel = *std::exchange(lane.open, nullptr);
    Fate fate = lane.closed ? Fate::kGone : Fate::kHeld;
    if (!lane.closed && lane.first_held == nullptr) fate = owner_.offer(parcel);
    if (fate == Fate::kGone) {
      recycle(parcel);
      return;
    }
    parcel.backlog = sizeof(Parcel) + parcel.bytes;
    lane.backlog.fetch_add(parcel.backlog, std::memory_order_relaxed);
    backlog_.fetch_add(parcel.backlog, std::memory_order_relaxed);
    if (fate == Fate::kCarried) return;
    (lane.first_held == nullptr ? lane.first_held : lane.last_held->next) = &parcel;
    lane.last_held = &parcel;
  }

  // Offers the held parcels again. True if any has gone.
  bool retry() {
    const size_t before = backlog();
    if (before == 0) return false;
    for (Lane& lane : lanes_) {
      while (Parcel* parcel = lane.first_held) {
        lane.first_held = parcel->next;  // Off the list, which a close() would empty.
        const Fate fate = owner_.offer(*parcel);
        if (fate == Fate::kGone) recycle(*parcel);
        if (fate != Fate::kHeld) continue;
        lane.first_held = parcel;
        break;
      }
    }
    return backlog() != before;
  }

  // Discards all for the peer that is not being carried, now and from now on.
  void close(uint32_t peer) {
    Lane& lane = lanes_[peer];
    lane.closed = true;
    if (lane.open != nullptr) recycle(*std::exchange(lane.open, nullptr));
    while (lane.first_held != nullptr) {
      recycle(*std::exchange(lane.first_held, lane.first_held->next));
    }
  }
  [[nodiscard]] bool closed(uint32_t peer) const { return lanes_[peer].closed; }

  void recycle(Parcel& parcel) {
    if (const size_t bytes = std::exchange(parcel.backlog, 0); bytes != 0) {
      lanes_[parcel.peer].backlog.fetch_sub(bytes, std::memory_order_relaxed);
      backlog_.fetch_sub(bytes, std::memory_order_relaxed);
    }
    if (parcel.loan != nullptr) settle(*std::exchange(parcel.loan, nullptr));
    if (parcels_.spare() >= kMostSpareBuffers) parcel.buffer.reset();
    parcel.data = nullptr;
    parcels_.give_back(parcel);
  }
  // For when every peer is closed, and the Owner can carry nothing any more.
  void recycle_all() {
    for (Parcel& parcel : parcels_.all()) {
      if (parcel.backlog != 0) recycle(parcel);
    }
  }

  // Messages, up to the last that was more than an answer.
  [[nodiscard]] uint64_t sent(uint32_t peer) const { return lanes_[peer].sent; }

  // Relaxed, as are all accesses to backlogs: they only pace the callers.
  [[nodiscard]] size_t backlog(uint32_t peer) const {
    return lanes_[peer].backlog.load(std::memory_order_relaxed);
  }
  [[nodiscard]] size_t backlog() const { return backlog_.load(std::memory_order_relaxed); }

 private:
  // More buffers than this, as a burst leaves them, go back to the system.
  static constexpr size_t kMostSpareBuffers = 64;

  struct Lane {
    Parcel* open = nullptr;  // not sent yet
    Parcel* first_held = nullptr;
    Parcel* last_held = nullptr;
    uint64_t messages = 0;  // the open one too
    uint64_t sent = 0;
    std::atomic<size_t> backlog{0};
    bool closed = false;
  };

  Owner& owner_;
  Digest key_;
  uint32_t rank_;
  std::vector<Lane> lanes_;
  Pool<Parcel> parcels_;
  Pool<Loan> loans_;
  std::atomic<size_t> backlog_{0};
};

}  // namespace tilewire::ucx
