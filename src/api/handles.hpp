// Checked handles: a number that says which kind of object, which slot, and which use of that slot.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "base/error.hpp"
#include "base/fork.hpp"
#include "comm/background.hpp"
#include "comm/communicator.hpp"
#include "comm/copies.hpp"
#include "comm/window.hpp"
#include "ep/calls.hpp"
#include "scheduler/scheduler.hpp"
#include "tilewire.h"

namespace tilewire::api {

template <class Object>
class HandleTable {
 public:
  HandleTable(uint64_t kind, const char* name) : kind_(kind), name_(name) {}

  uint64_t add(Object object) {
    const std::scoped_lock lock(process_mutex());
    if (vacant_.empty()) {
      if (slots_.size() > kIndexMask) fail(TW_OUT_OF_MEMORY, "too many {} handles are open", name_);
      slots_.emplace_back();
      vacant_.reserve(slots_.capacity());  // Releasing then never allocates.
      vacant_.push_back(slots_.size() - 1);
    }
    const uint32_t index = vacant_.back();
    vacant_.pop_back();
    Slot& slot = slots_[index];
    slot.object = std::move(object);
    slot.fork_depth = fork_depth();
    slot.id = (kind_ << kKindShift) | (uint64_t{++slot.uses} << kIndexBits) | index;
    return slot.id;
  }

  // A reference of the caller's own, so that another thread may release the handle meanwhile.
  Object get(uint64_t id) {
    const std::scoped_lock lock(process_mutex());
    const Slot& slot = find(id);
    if (slot.fork_depth != fork_depth()) {
      reject("this {} belongs to the process that forked this one; a child must join with tw_init",
             name_);
    }
    return slot.object;
  }

  // What release() would return.
  Object releasable(uint64_t id) {
    if (id == 0) return {};
    const std::scoped_lock lock(process_mutex());
    const Slot& slot = find(id);
    return slot.fork_depth == fork_depth() ? slot.object : Object{};
  }

  // Returns the object, for the caller to drop outside the lock. One inherited through a fork is
  // left where it is: its threads are gone, and its memory is still the parent's.
  Object release(uint64_t id) {
    if (id == 0) return {};
    const std::scoped_lock lock(process_mutex());
    Slot& slot = find(id);
    slot.id = 0;
    if (slot.fork_depth != fork_depth()) return {};
    vacant_.push_back(id & kIndexMask);
    return std::exchange(slot.object, {});
  }

 private:
  static constexpr int kIndexBits = 28;
  static constexpr int kKindShift = 60;
  static constexpr uint64_t kIndexMask = (uint64_t{1} << kIndexBits) - 1;

  struct Slot {
    uint64_t id = 0;  // 0 if vacant
    uint32_t uses = 0;
    uint32_t fork_depth = 0;
    Object object;
  };

  Slot& find(uint64_t id) {
    const uint64_t index = id & kIndexMask;
    if (id >> kKindShift != kind_ || index >= slots_.size()) {
      reject("{:#x} is not a {} handle", id, name_);
    }
    if (slots_[index].id != id) reject("the {} was closed or released: its handle is stale", name_);
    return slots_[index];
  }

  uint64_t kind_;
  const char* name_;
  std::vector<Slot> slots_;
  std::vector<uint32_t> vacant_;
};

// In this order, because the call's memory is the communicator's.
struct Pending {
  std::shared_ptr<Communicator> comm;
  std::shared_ptr<StartedCall> call;
};

struct Handles {
  HandleTable<std::shared_ptr<Communicator>> comms{1, "communicator"};
  HandleTable<shm::Block> buffers{2, "buffer"};
  HandleTable<std::shared_ptr<Window>> windows{3, "window"};
  HandleTable<std::shared_ptr<ep::Layer>> layers{4, "layer (ep)"};
  HandleTable<ep::Plan> plans{5, "dispatch (plan)"};
  HandleTable<Event> events{6, "event"};
  HandleTable<std::shared_ptr<scheduler::Scheduler>> schedulers{7, "scheduler"};
  HandleTable<Pending> pendings{8, "pending call"};
};

// Never destroyed: other threads may call in while the process exits.
inline Handles& handles() {
  static auto* const tables = new Handles;
  return *tables;
}

}  // namespace tilewire::api
