#include "pending.hpp"

#include "bindings.hpp"
#include "scalars.hpp"
#include "waiting.hpp"

namespace tilewire::python {
namespace {

using nb::literals::operator""_a;

Startable refusal(const Error& reason, PyPending::Discard discard) {
  return {{},
          [reason](tw_comm comm, tw_pending* pending) {
            return tw_reject_start(comm, reason.status(), reason.what(), pending);
          },
          [reason, discard](tw_pending pending) -> nb::object {
            raise_if_failed(without_gil([&] { return discard(pending); }));
            throw Error(reason);
          }};
}

}  // namespace

PyPending::PyPending(nb::handle comm, const char* call, Discard discard, Arrays arrays,
                     const std::function<Startable(const Place&)>& prepare)
    : comm_(nb::borrow(comm)) {
  const tw_comm handle = communicator().handle(call);
  Startable ready;
  try {
    ready = prepare(communicator().place_for(arrays));
  } catch (const std::exception&) {
    ready = refusal(current_refusal(handle), discard);
  }
  Dropped::Call& own = ticket_.front();
  const tw_status status = without_gil([&] { return ready.start(handle, &own.handle); });
  static uint64_t starts = 0;
  own.number = ++starts;
  own.arguments = std::move(ready.arguments);
  finish_ = std::move(ready.finish);
  // A start on a GPU may wait, and so be interrupted.
  if (status == TW_OK && PyErr_Occurred() != nullptr) communicator().dropped().keep(ticket_);
  raise_if_failed(status);
}

PyPending::~PyPending() {
  if (ticket_.empty()) return;
  Communicator& comm = communicator();
  comm.dropped().keep(ticket_);
  if (comm.closed()) comm.dropped().finish_before();  // Closing has ended them.
}

const Dropped::Call& PyPending::unfinished(const char* call) const {
  if (ticket_.empty()) refuse("{}: finish() has been called already", call);
  return ticket_.front();
}

nb::object PyPending::finish() {
  communicator().dropped().finish_before(unfinished("finish").number);
  raise_if_failed(TW_OK);
  const tw_pending handle = unfinished("finish").handle;  // Another thread may have come between.
  Dropped::Ticket ticket;
  ticket.swap(ticket_);
  auto finish = std::exchange(finish_, {});
  try {
    return finish(handle);
  } catch (const Error& error) {
    if (error.status() == TW_UNSUPPORTED) {  // See tw_dispatch_finish: it may still be pending.
      ticket.swap(ticket_);
      finish_ = std::move(finish);
    }
    throw;
  }
}

void PyPending::defer(nb::handle timeout) const {
  const int64_t timeout_ms = locally("defer", [&] { return to_timeout_ms(timeout); });
  throw_if_failed(tw_pending_defer(unfinished("defer").handle, timeout_ms));
}

void bind_pending(nb::module_& module) {
  nb::class_<PyPending>(module, "Pending", nb::is_generic(),
                        "A call that has started. Dropping it neither waits nor cancels.")
      .def("finish", &PyPending::finish,
           "Wait for the call, and return or raise what the blocking call would. Only once.")
      .def("defer", &PyPending::defer, "timeout"_a = nb::none(),
           "In a task: it will not end before the call has, so that finish() need not wait.");
}

}  // namespace tilewire::python
