// Keeps arrays alive for the started calls that nobody will finish.
#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <memory>

#include "errors.hpp"
#include "waiting.hpp"

namespace tilewire::python {

// Needs the GIL. Dropping an array can run any Python code, so each call is unlisted before that.
class Dropped {
 public:
  struct Call {
    tw_pending handle{};
    uint64_t number = 0;  // Rises with each start.
    std::shared_ptr<void> arguments;
  };
  // A list of one, made before its call starts, so that keeping it cannot fail.
  using Ticket = std::list<Call>;

  [[nodiscard]] bool empty() const { return calls_.empty(); }
  void keep(Ticket& ticket) { calls_.splice(calls_.end(), ticket); }

  // Finishes those that started before `number`, and ignores how they ended. It is for callers who
  // would wait for them anyway. What a signal handler raises meanwhile is left pending.
  void finish_before(uint64_t number = UINT64_MAX) {
    while (!calls_.empty()) {
      const auto first = std::ranges::min_element(calls_, {}, &Call::number);
      if (first->number >= number) return;
      Ticket ticket;
      ticket.splice(ticket.end(), calls_, first);
      // Either finish releases any call.
      if (without_gil([&] { return discard_dispatch(first->handle); }) == TW_UNSUPPORTED) {
        keep(ticket);  // This thread is in the middle of it.
        return;
      }
      const nb::error_scope raised;
      ticket.clear();
    }
  }

 private:
  std::list<Call> calls_;
};

}  // namespace tilewire::python
