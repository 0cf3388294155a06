// What a task leaves behind when it returns before its work has ended: conditions, in a list that
// its core writes and the poller (see poller.hpp) reads.
#pragma once

#include "tilewire/kernels/core.hpp"

namespace tilewire::kernels {

struct Condition {
  void* task;  // Means nothing to the poller.
  const TW_GLOBAL void* address;
  uint64_t expected;
  TW_GLOBAL void* doorbell;  // of the engine that writes `address`, if one does
  void* context;             // Belongs to the kind.
  int64_t timeout_ns;        // from when the poller first sees it
  uint32_t kind;             // its row in the poller's table
  int32_t peer;              // the rank that must act, or -1
};

// The list of one core: a ring, so a task may register any number of conditions. The two positions
// are 64 bits wide and only grow. Each has one writer.
struct ConditionList {
  static constexpr uint32_t kDepth = 128;

  struct alignas(kLineBytes) Entry {
    Condition condition;
  };

  alignas(2 * kLineBytes) uint64_t posted;
  alignas(2 * kLineBytes) uint64_t taken;
  alignas(2 * kLineBytes) Entry entries[kDepth];
};

// The task's end of a list. `start` is what both positions held at first.
class ConditionWriter {
 public:
  TW_FN ConditionWriter(TW_GLOBAL ConditionList* list, uint64_t start)
      : list_(list), position_(start) {}

  // False if the list is full. It never waits, since its core may be the one that has to poll.
  template <class Core>
  [[nodiscard]] TW_FN bool post(Core& core, const Condition& condition) {
    constexpr uint64_t kDepth = ConditionList::kDepth;
    // Pairs with the release in ConditionReader::take, which follows its read of this entry.
    if (!core.reached(&list_->taken, larger(position_ + 1, kDepth) - kDepth)) return false;
    TW_GLOBAL Condition* entry = &list_->entries[position_ % kDepth].condition;
    core.store(entry, condition);
    core.write_back(entry, sizeof(Condition));
    core.release(&list_->posted, ++position_);  // Pairs with the wait in ConditionReader::take.
    return true;
  }

 private:
  TW_GLOBAL ConditionList* list_;
  uint64_t position_;
};

// The poller's end.
class ConditionReader {
 public:
  TW_FN ConditionReader(TW_GLOBAL ConditionList* list, uint64_t start)
      : list_(list), position_(start) {}

  // False if the list is empty.
  template <class Core>
  [[nodiscard]] TW_FN bool take(Core& core, Condition& condition) {
    // Pairs with the release in ConditionWriter::post.
    if (!core.reached(&list_->posted, position_ + 1)) return false;
    const TW_GLOBAL Condition* entry = &list_->entries[position_ % ConditionList::kDepth].condition;
    // This core may still cache the entry as it was one lap ago.
    core.invalidate(entry, sizeof(Condition));
    condition = core.load(entry);
    core.release(&list_->taken, ++position_);  // Pairs with the wait in ConditionWriter::post.
    return true;
  }

 private:
  TW_GLOBAL ConditionList* list_;
  uint64_t position_;
};

}  // namespace tilewire::kernels
