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
  PyEvent(nb::object comm, std::shared_ptr<const InFlight::End> end)
      : comm_(std::move(comm)), end_(std::move(end)) {}

  [[nodiscard]] tw_event handle() const { return end_->event.handle(); }
  [[nodiscard]] bool test() const;
  void wait(nb::handle timeout) const;
  void defer(nb::handle timeout) const;

 private:
  void reap() const;

  nb::object comm_;  // keeps the arrays
  std::shared_ptr<const InFlight::End> end_;
};

}  // namespace tilewire::python
