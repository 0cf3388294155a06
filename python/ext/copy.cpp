#include "copy.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <span>
#include <string>
#include <vector>

#include "arrays.hpp"
#include "bindings.hpp"
#include "scalars.hpp"
#include "waiting.hpp"

namespace tilewire::python {
namespace {

using nb::literals::operator""_a;

// The arguments of one tw_copy, and the objects that own their memory.
class Submission {
 public:
  tw_transfer describe(nb::handle target, nb::handle source) {
    const Region to = side(target, "target", Access::kWrite);
    const Region from = side(source, "source", Access::kRead);
    if (to.bytes && from.bytes && *to.bytes != *from.bytes) {
      refuse("target has {} bytes, but source has {}", *to.bytes, *from.bytes);
    }
    const std::optional<size_t> bytes = to.bytes ? to.bytes : from.bytes;
    if (!bytes) refuse("both sides are in windows, so at() must be given nbytes for one");
    return {to.location, from.location, *bytes};
  }

  PyEvent start(nb::handle_t<Communicator> self, const char* call,
                std::span<const tw_transfer> transfers) {
    auto& comm = nb::cast<Communicator&>(self);
    const tw_comm handle = comm.handle(call);
    tw_event started{};
    const tw_status status =
        without_gil([&] { return tw_copy(handle, transfers.data(), transfers.size(), &started); });
    std::shared_ptr<InFlight::End> end = ticket_.front().end;
    end->event = Event(started);
    // Any other failure may have started some of the copies.
    if (status != TW_INVALID_ARGUMENT) comm.in_flight().keep(ticket_);
    raise_if_failed(status);
    return {nb::borrow(self), std::move(end)};
  }

 private:
  Region side(nb::handle object, const char* name, Access access) {
    if (nb::isinstance<Region>(object)) {
      regions_.push_back(nb::borrow(object));
      return nb::cast<const Region&>(object);
    }
    View view = view_of(object, name, access);
    if (!view.contiguous()) refuse("{} must be C-contiguous, since it is copied as bytes", name);
    ticket_.front().arrays.push_back(view.pin ? std::move(view.pin) : nb::borrow(object));
    return {tw_at_address(view.data), view.bytes()};
  }

  InFlight::Ticket ticket_{1};
  std::vector<nb::object> regions_;  // They keep their windows open until the library holds them.
};

PyEvent copy(nb::handle_t<Communicator> self, nb::handle target, nb::handle source) {
  nb::cast<Communicator&>(self).in_flight().reap();
  Submission submission;
  const tw_transfer transfer = locally("copy", [&] { return submission.describe(target, source); });
  return submission.start(self, "copy", {&transfer, 1});
}

PyEvent copy_batch(nb::handle_t<Communicator> self, nb::handle pairs) {
  nb::cast<Communicator&>(self).in_flight().reap();
  Submission submission;
  std::vector<tw_transfer> transfers;
  locally("copy_batch", [&] {
    // Making a pair can run any Python code, so all are made before an address is taken.
    for (const nb::handle pair : nb::tuple(pairs)) {
      try {
        if (!nb::isinstance<nb::tuple>(pair) || nb::len(pair) != 2) {
          refuse("it must be a tuple (target, source), not {}", class_of(pair));
        }
        transfers.push_back(submission.describe(pair[0], pair[1]));
      } catch (const Error& error) {
        refuse("transfer {}: {}", transfers.size(), error.what());
      }
    }
  });
  return submission.start(self, "copy_batch", transfers);
}

std::pair<std::string, std::string> start_engine(const Communicator& self) {
  const tw_comm comm = self.handle("start_copy_engine");
  auto info = sized<tw_copy_engine_info>();
  raise_if_failed(without_gil([&] { return tw_copy_engine_start(comm, &info); }));
  return {info.engine, info.reason};
}

void stop_engine(Communicator& self) {
  const tw_comm comm = self.handle("stop_copy_engine");
  raise_if_failed(without_gil([&] { return tw_copy_engine_stop(comm); }));
  self.in_flight().reap();
}

}  // namespace

bool PyEvent::test() const {
  int ended = 0;
  raise_if_failed(without_gil([&] { return tw_event_test(handle(), &ended); }));
  if (ended != 0) reap();
  return ended != 0;
}

void PyEvent::wait(nb::handle timeout) const {
  const int64_t timeout_ms = locally("wait", [&] { return to_timeout_ms(timeout); });
  raise_if_failed(without_gil([&] { return tw_event_wait(handle(), timeout_ms); }));
  reap();
}

void PyEvent::defer(nb::handle timeout) const {
  throw_if_failed(
      tw_event_defer(handle(), locally("defer", [&] { return to_timeout_ms(timeout); })));
}

void PyEvent::reap() const {
  InFlight& in_flight = nb::cast<Communicator&>(comm_).in_flight();
  in_flight.forget(*end_);
  in_flight.reap();
}

void bind_copies(nb::module_& module, nb::class_<Communicator>& communicator) {
  // NOLINTNEXTLINE(bugprone-unused-raii): making it registers it
  nb::class_<Region>(module, "Region", "One side of a copy. Made by Window.at().");
  nb::class_<PyEvent>(module, "Event",
                      "The end of some copies. Dropping it neither waits nor cancels.")
      .def("test", &PyEvent::test, "Whether the copies have ended.")
      .def("wait", &PyEvent::wait, "timeout"_a = nb::none(),
           "Wait until the copies have ended. A Timeout here breaks nothing.")
      .def("defer", &PyEvent::defer, "timeout"_a = nb::none(),
           "In a task: as wait(), but the task waits and its worker goes on.");
  communicator
      .def("copy", copy, "target"_a.none(), "source"_a.none(),
           "Start a copy between contiguous arrays or regions of windows, and return its Event.\n\n"
           "Both are kept alive until it ends. Until then, do not change or resize them.")
      .def("copy_batch", copy_batch, "pairs"_a.none(),
           "copy() for each (target, source) in order, with one doorbell and one Event.")
      .def("start_copy_engine", start_engine,
           "Start the engine, as the first copy would. Return its name, and why if it is 'none'.")
      .def("stop_copy_engine", stop_engine,
           "Finish all copies and release the engine. A failure can be retried.");
}

}  // namespace tilewire::python
