#include "devices/sim/queue.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <string_view>
#include <utility>

#include "tilewire/host/coherent.hpp"

namespace tilewire::sim {
namespace {

// Shallow rings wrap and fill at once.
constexpr std::array<uint32_t, 4> kDepths = {4, 8, 16, 64};
// One write in this many is held up for a moment.
constexpr uint64_t kStragglers = 16;
// Any status but 0 is an error. The hardware's own codes are not on record.
constexpr uint8_t kRemoteError = 3;

size_t digest_of(const Work& work) {
  return std::hash<std::string_view>()({pointer(work.source), work.bytes});
}

// Ranks that run free read while this writes, and then find a block's end no sooner than its start.
void copy_in_order(char* target, const char* source, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    // Release: pairs with the acquire of a kernel that polls a flag in the block.
    if (uint64_t word = 0; reinterpret_cast<uintptr_t>(target + done) % sizeof(word) == 0 &&
                           bytes - done >= sizeof(word)) {
      std::memcpy(&word, source + done, sizeof(word));
      host::CoherentOps::release(reinterpret_cast<uint64_t*>(target + done), word);
      done += sizeof(word);
    } else {
      target[done] = source[done];
      ++done;
    }
  }
}

}  // namespace

Queue::Queue(World& world, Memory& memory, uint32_t rank, uint32_t ranks, uint32_t index,
             uint64_t position)
    : tail_{{position}},
      record_{{position}},
      world_(world),
      memory_(memory),
      rank_(rank),
      index_(index),
      debtor_(memory.new_debtor()),
      entries_(kDepths.at(world.draw(kDepths.size()))),
      completions_(entries_.size()),
      peers_(ranks) {
  const auto slots = static_cast<uint32_t>(entries_.size());
  // Both counters soon wrap their 32 bits.
  freed_ = head_ = static_cast<uint32_t>(-world.draw(uint64_t{4} * slots));
  completion_head_ = static_cast<uint32_t>(-world.draw(uint64_t{4} * slots));
  completion_tail_.words[0] = completion_head_;
  for (uint32_t counter = completion_head_ - slots; counter != completion_head_; ++counter) {
    completions_[counter % slots] =
        std::bit_cast<Line>(encode_completion(counter, slots, 0, 0, 0, kRemoteError));
  }
  for (uint32_t peer = 0; peer < ranks; ++peer) {
    const Port port{peer};
    Eid reversed = port.eid();
    std::ranges::reverse(reversed);
    const auto words = std::bit_cast<std::array<uint64_t, 2>>(reversed);
    peers_[peer] = {{words[0], words[1]}, arena(peer).begin, port.tpn(index), port.token_id()};
  }
  view_ = {.ring = {.entries = entries_.data(),
                    .doorbell = static_cast<host::Doorbell*>(this),
                    .tail = tail_.words.data(),
                    .record = record_.words.data(),
                    .depth = slots,
                    .skew = static_cast<uint32_t>(head_ - position)},
           .peers = peers_.data(),
           .peer_count = ranks,
           .completions = completions_.data(),
           .completion_doorbell = static_cast<host::Doorbell*>(&receipt_),
           .completion_tail = completion_tail_.words.data()};
}

Bytes Queue::arena(uint32_t rank) const {
  const size_t bytes = memory_.arenas().size() / peers_.size();
  return {pointer(memory_.arenas().begin + (rank * bytes)), bytes};
}

bool Queue::is_outside(const Work& work) const {
  const Bytes region = arena(work.peer);
  const auto fits = [&](uint64_t address, uint64_t bytes) {
    return address >= region.begin && address <= region.end && bytes <= region.end - address;
  };
  return (work.bytes != 0 && !fits(work.target, work.bytes)) ||
         (work.notify && (!fits(work.notify->address, sizeof(uint64_t)) ||
                          work.notify->address % sizeof(uint64_t) != 0));
}

std::string Queue::describe(const Accepted& write) const {
  const Work& work = write.work;
  const Bytes region = arena(work.peer);
  std::string text = fmt::format("the write of {} bytes to offset {} of rank {}", work.bytes,
                                 work.target - region.begin, work.peer);
  if (work.notify) text += fmt::format(", with a word at {},", work.notify->address - region.begin);
  text += fmt::format(" that queue pair {} was rung for at {}", index_, name_of(write.place));
  if (write.refused) {
    text +=
        fmt::format(" is outside that arena's {} bytes, or its word is not aligned", region.size());
  }
  return text;
}

void Queue::accept(Processor& ringer, uint32_t head, Place place) {
  try {
    ringer.publish_debts();  // It may have paid some in this step.
    if (head - head_ >= depth() || head - freed_ >= depth()) {
      fail(TW_DEVICE_FAULT,
           "it moves the head by {} in a ring of {} slots, of which {} are in use. Reading their "
           "completions must come before their reuse",
           head - head_, depth(), head_ - freed_);
    }
    launch_ = &ringer.cluster();
    while (head_ != head) admit(ringer, head - head_, place);
  } catch (const Failure& fault) {
    fail(fault.status(), "rings the doorbell of queue pair {} at {}, but {}", index_,
         name_of(place), fault.what());
  }
}

// Accepts the entry at the head if it, and all that it sends, has reached memory.
void Queue::admit(const Processor& ringer, uint32_t blocks_left, Place place) {
  const Line& first = entries_[head_ % depth()];
  const Line& second = entries_[(head_ + 1) % depth()];
  for (const Line* block : {&first, blocks_left > 1 ? &second : &first}) {
    if (const auto stored = ringer.unwritten({block, sizeof(Line)})) {
      fail(TW_DEVICE_FAULT, "the entry that it stored at {} has not been written back",
           name_of(*stored));
    }
  }
  try {
    const Work work = decode_work(std::bit_cast<Block>(first), std::bit_cast<Block>(second), head_,
                                  depth(), index_, view_.peer_count);
    if (work.blocks() > blocks_left) fail(TW_DEVICE_FAULT, "lacks its second block");
    check(ringer, work);
    const bool refused = is_outside(work);
    head_ += work.blocks();
    accepted_.push_back({.work = work,
                         .last = head_ - 1,
                         .place = place,
                         .due_ns = world_.draw(kStragglers) == 0 ? world_.now_ns() + kMomentNs : 0,
                         .digest = digest_of(work),
                         .refused = refused,
                         .begin = 0,
                         .end = refused ? 0 : work.bytes,
                         .owes_word = !refused && work.notify.has_value()});
  } catch (const Failure& fault) {
    fail(fault.status(), "the entry in slot {} {}", head_ % depth(), fault.what());
  }
}

void Queue::check(const Processor& ringer, const Work& work) const {
  if (work.bytes == 0) return;
  const Bytes source(pointer(work.source), work.bytes);
  const Bytes target(pointer(work.target), work.bytes);
  if (source.end < source.begin || !arena(rank_).contains(source)) {
    fail(TW_DEVICE_FAULT, "has a source outside this rank's arena. Use tw_alloc or a window");
  }
  if (source.overlaps(target)) fail(TW_DEVICE_FAULT, "has sides that overlap");
  for (const auto& [side, bytes] : {std::pair("source", source), {"target", target}}) {
    if (const auto stored = ringer.unwritten(bytes)) {
      fail(TW_DEVICE_FAULT, "has a {} that the core wrote at {}, with no write_back or drain since",
           side, name_of(*stored));
    }
  }
  if (const auto story = memory_.debt_in(source, false, debtor_)) {
    fail(TW_DEVICE_FAULT, "has a stale source: {}", *story);
  }
}

void Queue::Receipt::accept(Processor& /*ringer*/, uint32_t tail, Place place) {
  const uint32_t count = (tail - (queue.completion_head_ - queue.completed_)) & 0xFFFFFF;
  if (tail > 0xFFFFFF || count > queue.completed_) {
    fail(TW_DEVICE_FAULT, "tells queue pair {} at {} that it has read {} completions, of {}",
         queue.index_, name_of(place), count, queue.completed_);
  }
  for (uint32_t i = 0; i < count; ++i) {
    queue.freed_ = queue.accepted_.front().last + 1;
    queue.accepted_.pop_front();
    --queue.completed_;
  }
}

bool Queue::can_move(size_t index) const {
  const Accepted& write = accepted_[index];
  if (write.begin != write.end) return true;
  if (!write.owes_word) return index == completed_;
  const auto comes_first = [&](const Accepted& earlier) {
    return earlier.owes_word && earlier.work.notify->address == write.work.notify->address;
  };
  return std::none_of(accepted_.begin(), accepted_.begin() + static_cast<ptrdiff_t>(index),
                      comes_first);
}

int64_t Queue::due_ns() const {
  int64_t due = kNever;
  for (size_t i = completed_; i < accepted_.size() && due != 0; ++i) {
    if (can_move(i)) due = std::min(due, accepted_[i].due_ns);
  }
  return due;
}

void Queue::advance() {
  const size_t open = accepted_.size() - completed_;
  if (open == 0) return;
  for (size_t start = world_.draw(open), tried = 0; tried < open; ++tried) {
    const size_t index = completed_ + ((start + tried) % open);
    Accepted& write = accepted_[index];
    if (write.due_ns > world_.now_ns() || !can_move(index)) continue;
    if (write.begin != write.end) {
      land_piece(write);
    } else if (write.owes_word) {
      land_word(write);
    } else {
      complete();
    }
    return;
  }
}

// All that is left half of the time, and otherwise some blocks of its front or its back.
void Queue::land_piece(Accepted& write) {
  const Work& work = write.work;
  uint64_t begin = write.begin;
  uint64_t end = write.end;
  // Arenas are aligned, so no draw depends on an address.
  const uint64_t cut = (work.target + begin + world_.draw(end - begin)) / kWholeBytes * kWholeBytes;
  if (world_.draw(2) == 0 || cut <= work.target + begin) {
    if (digest_of(work) != write.digest) {
      fail(TW_DEVICE_FAULT,
           "rank {} changed the source of {} while it was under way. A wait for done or quiet must "
           "come first",
           world_.rank(), describe(write));
    }
    write.begin = end;
  } else if (world_.draw(2) == 0) {
    write.begin = end = cut - work.target;
  } else {
    write.end = begin = cut - work.target;
  }
  if (world_.free()) {
    copy_in_order(pointer(work.target + begin), pointer(work.source + begin), end - begin);
  } else {
    std::memcpy(pointer(work.target + begin), pointer(work.source + begin), end - begin);
  }
}

void Queue::land_word(Accepted& write) {
  // Pairs with the acquire of whoever waits on this word.
  host::CoherentOps::release(reinterpret_cast<uint64_t*>(pointer(write.work.notify->address)),
                             write.work.notify->value);
  write.owes_word = false;
}

void Queue::complete() {
  const Accepted& write = accepted_[completed_++];
  if (write.refused && launch_ != nullptr) launch_->explain_fault(describe(write));
  const uint32_t counter = completion_head_++;
  // Only this rank reads it, under the Lock.
  completions_[counter % depth()] = std::bit_cast<Line>(
      encode_completion(counter, depth(), write.last, Port{write.work.peer}.tpn(index_),
                        write.work.bytes, write.refused ? kRemoteError : 0));
}

std::optional<std::string> Queue::end(const Cluster& launch) {
  if (launch_ != &launch) return std::nullopt;
  launch_ = nullptr;
  const auto early = std::ranges::find_if(
      accepted_, [](const Accepted& write) { return write.work.bytes != 0 || write.refused; });
  if (early == accepted_.end()) {
    // Bare words have no source to keep.
    while (completed_ < accepted_.size()) {
      if (accepted_[completed_].owes_word) land_word(accepted_[completed_]);
      complete();
    }
    return std::nullopt;
  }
  std::string reason = describe(*early);
  if (!early->refused) reason = "its kernel ends with no wait for done or quiet after " + reason;
  accepted_.resize(completed_);
  return reason;
}

}  // namespace tilewire::sim
