// The loop that reads the lists of conditions, polls each, and retires it exactly once. It serves
// an *Owner*, which provides:
//
//   abandons(condition)               whether to stop waiting for it
//   ended(condition, verdict, seen)   follows the condition's retire
#pragma once

#include "tilewire/kernels/conditions.hpp"
#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/ring.hpp"

namespace tilewire::kernels {

// A poll gives one of the first three.
enum class Verdict : uint8_t { kPending, kHeld, kFailed, kTimedOut, kAbandoned };

// A row of the table of kinds. A poll must invalidate what it reads, or read past the cache.
template <class Core>
struct Kind {
  Verdict (*poll)(Core& core, const void* state, const Condition& condition, uint64_t& seen);
  // Called once for each condition, however it ended. May be null.
  void (*retire)(Core& core, const void* state, const Condition& condition);
  const void* state;
};

// The 64-bit word at `address` has reached `expected`: Window::counter and Window::value_after give
// those of a peer's signal.
template <class Core>
TW_FN Verdict poll_counter(Core& core, const void* /*state*/, const Condition& condition,
                           uint64_t& seen) {
  const auto* word = static_cast<const TW_GLOBAL uint64_t*>(condition.address);
  // Both pair with the release of whoever raises the word.
  if (core.reached(word, condition.expected)) return Verdict::kHeld;
  seen = core.acquire(word);
  return seen >= condition.expected ? Verdict::kHeld : Verdict::kPending;
}

// An engine's record has reached a CopyEvent's value. A plain copy has no record, and has ended.
template <class Core>
TW_FN Verdict poll_copy(Core& core, const void* /*state*/, const Condition& condition,
                        uint64_t& seen) {
  const auto* record = static_cast<const TW_GLOBAL uint64_t*>(condition.address);
  if (record == nullptr) return Verdict::kHeld;
  const bool ended = finished(core, record, condition.doorbell, condition.expected, TW_HERE);
  if (!ended) seen = core.acquire(record);  // Pairs with the engine's write of the record.
  return ended || seen >= condition.expected ? Verdict::kHeld : Verdict::kPending;
}

// Conditions that do not hold yet wait in memory that is the poller's alone, like scratch.
template <class Core>
class Poller {
 public:
  struct Waiting {
    Condition condition;
    int64_t deadline_ns;
  };

  TW_FN explicit Poller(const Kind<Core>* kinds) : kinds_(kinds) {}

  [[nodiscard]] TW_FN size_t size() const { return size_; }
  [[nodiscard]] TW_FN bool full() const { return size_ == capacity_; }
  // `table` starts with the size() entries of the one before.
  TW_FN void use(Waiting* table, size_t capacity) {
    table_ = table;
    capacity_ = capacity;
  }

  // Polls what is new in a list, up to one lap of it. What finds the table full stays in the list.
  template <class Owner>
  TW_FN Step collect(Core& core, ConditionReader& list, int64_t now_ns, Owner& owner) {
    uint32_t taken = 0;
    for (; taken < ConditionList::kDepth && !full(); ++taken) {
      Waiting& fresh = table_[size_];
      if (!list.take(core, fresh.condition)) break;
      fresh.deadline_ns = now_ns + fresh.condition.timeout_ns;
      if (!ends(core, fresh, now_ns, owner)) ++size_;
    }
    return taken == 0 ? Step::kBlocked : Step::kAdvanced;
  }

  // Polls the next `count` waiting conditions in turn, or each once if there are no more than that.
  template <class Owner>
  TW_FN void poll(Core& core, size_t count, int64_t now_ns, Owner& owner) {
    if (count >= size_) {
      count = size_;
      cursor_ = 0;
      next_deadline_ns_ = INT64_MAX;
    }
    for (; count != 0; --count) {
      cursor_ = visit(core, cursor_ < size_ ? cursor_ : 0, now_ns, owner);
    }
  }

  // Polls the `count` newest. Most waits are short, so these end soonest however many are older.
  template <class Owner>
  TW_FN void poll_newest(Core& core, size_t count, int64_t now_ns, Owner& owner) {
    for (size_t index = size_ - smaller(count, size_); index < size_;) {
      index = visit(core, index, now_ns, owner);
    }
  }

  // No waiting condition times out before this.
  [[nodiscard]] TW_FN int64_t next_deadline_ns() const { return next_deadline_ns_; }

 private:
  // Returns the index to visit next.
  template <class Owner>
  TW_FN size_t visit(Core& core, size_t index, int64_t now_ns, Owner& owner) {
    if (!ends(core, table_[index], now_ns, owner)) return index + 1;
    table_[index] = table_[--size_];
    return index;
  }

  // A reason to give up is read before the poll, so what came in time is never missed.
  template <class Owner>
  TW_FN bool ends(Core& core, const Waiting& waiting, int64_t now_ns, Owner& owner) {
    const Condition& condition = waiting.condition;
    const Kind<Core>& kind = kinds_[condition.kind];
    const bool abandoned = owner.abandons(condition);
    uint64_t seen = 0;
    Verdict verdict = kind.poll(core, kind.state, condition, seen);
    if (verdict == Verdict::kPending) {
      if (!abandoned && now_ns < waiting.deadline_ns) {
        next_deadline_ns_ = smaller(next_deadline_ns_, waiting.deadline_ns);
        return false;
      }
      verdict = abandoned ? Verdict::kAbandoned : Verdict::kTimedOut;
    }
    if (kind.retire != nullptr) kind.retire(core, kind.state, condition);
    owner.ended(condition, verdict, seen);
    return true;
  }

  const Kind<Core>* kinds_;
  Waiting* table_ = nullptr;
  size_t capacity_ = 0;
  size_t size_ = 0;
  size_t cursor_ = 0;
  int64_t next_deadline_ns_ = INT64_MAX;
};

}  // namespace tilewire::kernels
