// tilewire.Region and tilewire.Event.
#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "communicator.hpp"

namespace tilewire::python {

// A place in a window, as one side of a copy.
struct Region {
  tw_location location{};
  std::optional<size_t> bytes;  // Unset: as many as the other side has.
};

class PyEvent {
 public:
  PyEvent(nb::object comm, std::shared_ptr<const Event> event)
      : comm_(std::move(comm)), event_(std::move(event)) {}

  [[nodiscard]] tw_event handle() const { return event_->handle(); }
  [[nodiscard]] bool test() const;
  void wait(nb::handle timeout) const;
  void defer(nb::handle timeout) const;

 private:
  void reap() const;

  nb::object comm_;  // keeps the arrays
  std::shared_ptr<const Event> event_;
};

}  // namespace tilewire::python
