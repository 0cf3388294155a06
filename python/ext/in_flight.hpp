// Keeps arrays alive until the copies that use them have ended.
#pragma once

#include <list>
#include <memory>
#include <vector>

#include "errors.hpp"
#include "waiting.hpp"

namespace tilewire::python {

// Needs the GIL. Dropping an array can run any Python code, so each is unlisted before that.
class InFlight {
 public:
  struct Batch {
    std::vector<nb::object> arrays;
    std::shared_ptr<Event> event = std::make_shared<Event>();
  };
  // A list of one, made before its copies start, so that keeping it cannot fail.
  using Ticket = std::list<Batch>;

  // With an empty event, the batch is kept for as long as this object.
  void keep(Ticket& ticket) {
    auto& list = *ticket.front().event ? batches_ : untracked_;
    list.splice(list.end(), ticket);
  }

  // Lets go of the oldest batches, as far as they have ended.
  void reap() {
    while (!batches_.empty()) {
      const std::shared_ptr<const Event> oldest = batches_.front().event;
      if (!has_ended(*oldest)) return;
      forget_if_oldest(*oldest);
    }
  }

  // For an event that has ended.
  void forget_if_oldest(const Event& event) {
    if (batches_.empty() || batches_.front().event.get() != &event) return;
    std::list<Batch> ended;
    ended.splice(ended.end(), batches_, batches_.begin());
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
