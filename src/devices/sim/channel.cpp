#include "devices/sim/channel.hpp"

#include <bit>
#include <cstring>
#include <string>
#include <utility>

#include "tilewire/host/coherent.hpp"

namespace tilewire::sim {
namespace {

// From the least that holds a copy: a shallow ring wraps and fills at once.
constexpr std::array<uint32_t, 4> kDepths = {3, 5, 16, 128};
// A rank's room for debts is small, and its cores need some.
constexpr size_t kMostDebts = 3;

}  // namespace

Channel::Channel(Device& device, uint32_t index, uint64_t position)
    : tail_{{position}},
      record_{{position}},
      device_(&device),
      index_(index),
      debtor_(device.memory().new_debtor()),
      entries_(kDepths.at(device.world().draw(kDepths.size()))),
      payloads_(entries_.size()),
      head_(position) {
  const auto depth = static_cast<uint32_t>(entries_.size());
  World& world = device.world();
  view_ = {.ring = {.entries = entries_.data(),
                    .doorbell = static_cast<host::Doorbell*>(this),
                    .tail = tail_.words.data(),
                    .record = record_.words.data(),
                    .depth = depth,
                    .skew = static_cast<uint32_t>(world.draw(depth))},
           .payloads = payloads_.data(),
           .stream_id = static_cast<uint16_t>(UINT16_MAX - index),
           // Task ids wrap soon.
           .task_skew = static_cast<uint16_t>(-position - world.draw(depth))};
}

uint32_t Channel::slot_of(uint64_t position) const {
  return (position + view_.ring.skew) % view_.ring.depth;
}

bool Channel::is_completion(const Decoded& copy) const {
  return copy.target.overlaps({&record_, sizeof(record_)});
}

Decoded Channel::fetch(uint64_t position) const {
  const Decoded copy = decode(std::bit_cast<Sqe>(entries_[slot_of(position)]), view_.stream_id,
                              static_cast<uint16_t>(position + view_.task_skew));
  if (is_completion(copy) && (pointer(copy.target.begin) != static_cast<const void*>(&record_) ||
                              copy.target.size() != sizeof(record_))) {
    fail(TW_DEVICE_FAULT, "writes the record, but is no copy of exactly its line");
  }
  return copy;
}

void Channel::accept(Processor& ringer, uint32_t tail, Place place) {
  try {
    if (device_ == nullptr) fail(TW_DEVICE_FAULT, "the engine has been stopped");
    ringer.publish_debts();  // It may have paid some in this step.
    const uint32_t depth = view_.ring.depth;
    if (tail >= depth) fail(TW_DEVICE_FAULT, "tail {} is outside its {} slots", tail, depth);
    const uint64_t first = head_ + accepted_.size();
    const uint32_t count = (tail + depth - slot_of(first)) % depth;
    if (accepted_.size() + count >= depth) {
      fail(TW_DEVICE_FAULT,
           "it overruns the ring, whose {} slots still hold {} entries. A wait for the record must "
           "come before their reuse",
           depth, accepted_.size());
    }
    for (uint64_t position = first; position < first + count; ++position) {
      check(ringer, position, place);
    }
  } catch (const Failure& fault) {
    fail(fault.status(), "rings the doorbell of copy channel {} at {}, but {}", index_,
         name_of(place), fault.what());
  }
  publish_debts();
}

// Accepts an entry if it, and all that it copies, has reached memory.
void Channel::check(const Processor& core, uint64_t position, Place place) {
  const uint32_t slot = slot_of(position);
  if (const auto stored = core.unwritten({&entries_[slot], sizeof(Line)})) {
    fail(TW_DEVICE_FAULT, "the entry that it stored at {} has not been written back",
         name_of(*stored));
  }
  try {
    const Decoded copy = fetch(position);
    for (const auto& [side, bytes] : {std::pair("source", copy.source), {"target", copy.target}}) {
      if (const auto stored = core.unwritten(bytes)) {
        fail(TW_DEVICE_FAULT,
             "has a {} that the core wrote at {}, with no write_back or drain since", side,
             name_of(*stored));
      }
    }
    // This channel's own copies come first anyway.
    if (const auto story = device_->memory().debt_in(copy.source, false, debtor_)) {
      fail(TW_DEVICE_FAULT, "has a stale source: {}", *story);
    }
    accepted_.push_back({copy, place});
  } catch (const Failure& fault) {
    fail(fault.status(), "the entry in slot {} {}", slot, fault.what());
  }
}

void Channel::advance() {
  if (transfer_) {
    transfer_->land_piece(device_->world());
    if (!transfer_->landed()) return;
    transfer_.reset();
  } else if (const Decoded copy = fetch_head(); is_completion(copy)) {
    // A line lands whole, so the record's word is never torn.
    uint64_t value = 0;
    std::memcpy(&value, pointer(copy.source.begin), sizeof(value));
    host::CoherentOps::release(record_.words.data(), value);  // Pairs with kernels::finished.
  } else {
    transfer_.emplace(pointer(copy.target.begin), pointer(copy.source.begin), copy.target.size());
    return;
  }
  accepted_.pop_front();
  ++head_;
  publish_debts();
}

// From memory again, as late as hardware might.
Decoded Channel::fetch_head() const {
  try {
    return fetch(head_);
  } catch (const Failure& fault) {
    fail(fault.status(),
         "rank {}, copy channel {} finds an entry of the doorbell at {} overwritten: it {}",
         device_->world().rank(), index_, name_of(accepted_.front().place), fault.what());
  }
}

void Channel::finish() {
  try {
    while (busy()) advance();
  } catch (const Failure& fault) {
    device_->owner().fail(fault);
  }
  accepted_.clear();
  publish_debts();
  device_ = nullptr;
}

// Lets the simulator report a core that reads a target too soon.
void Channel::publish_debts() {
  std::vector<Memory::Owed> debts;
  for (const auto& [copy, place] : accepted_) {
    if (debts.size() == kMostDebts) break;
    if (is_completion(copy)) continue;
    debts.push_back({copy.target, false,
                     fmt::format("rank {} began to copy there at {}, and that copy "
                                 "has not ended",
                                 device_->world().rank(), name_of(place))});
  }
  device_->memory().owe(debtor_, debts);
}

}  // namespace tilewire::sim
