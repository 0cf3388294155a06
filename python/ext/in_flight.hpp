// Keeps arrays alive until the copies that use them have ended.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "errors.hpp"
#include "waiting.hpp"

namespace tilewire::python {

// Needs the GIL. Dropping an array can run any Python code, so each is unlisted before that.
class InFlight {
 public:
  // A batch's event. It also stands for the earlier batches of its thread.
  struct End {
    Event event;
    uint64_t thread = 0;
    uint64_t number = 0;
  };
  struct Batch {
    std::vector<nb::object> arrays;
    std::shared_ptr<End> end = std::make_shared<End>();
  };
  // A list of one, made before its copies start, so that keeping it cannot fail.
  using Ticket = std::list<Batch>;

  // With an empty event, the batch is kept for as long as this object.
  void keep(Ticket& ticket) {
    static uint64_t batches = 0;
    // Not the system's id, which a later thread may inherit.
    thread_local const uint64_t thread = ++batches;
    End& end = *ticket.front().end;
    end.thread = thread;
    end.number = ++batches;
    auto& list = end.event ? batches_ : untracked_;
    list.splice(list.end(), ticket);
  }

  // Lets go of the oldest batches, as far as they have ended.
  void reap() {
    while (!batches_.empty()) {
      const std::shared_ptr<const End> oldest = batches_.front().end;
      if (!has_ended(oldest->event)) return;
      forget(*oldest);
    }
  }

  // Lets go of the batches that `reached` stands for.
  void forget(const End& reached) {
    std::list<Batch> ended;
    for (auto next = batches_.begin();
         next != batches_.end() && next->end->number <= reached.number;) {
      const auto batch = next++;
      if (batch->end->thread == reached.thread) ended.splice(ended.end(), batches_, batch);
    }
  }

  void take_over(InFlight& other) {
    batches_.splice(batches_.end(), other.batches_);
    untracked_.splice(untracked_.end(), other.untracked_);
  }

  // Keeps the arrays for good: an engine that would not stop may still use them.
  void abandon() {
    for (auto* list : {&batches_, &untracked_}) {
      for (Batch& batch : *list) {
        for (nb::object& array : batch.arrays) array.release();
      }
    }
  }

 private:
  static bool has_ended(const Event& event) {
    int ended = 0;
    // A test may copy, or take a turn of the simulator.
    const tw_status status = without_gil([&] { return tw_event_test(event.handle(), &ended); });
    raise_if_failed(TW_OK);  // Only what a signal handler raised: a failure is for its own event.
    return status == TW_OK && ended != 0;
  }

  std::list<Batch> batches_;
  std::list<Batch> untracked_;
};

}  // namespace tilewire::python
