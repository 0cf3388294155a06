// tilewire.Pending, and how the other classes bind the starts of collective calls.
#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "communicator.hpp"

namespace tilewire::python {

// A call whose arguments have been read.
struct Startable {
  std::shared_ptr<void> arguments;                       // They hold the arrays.
  std::function<tw_status(tw_comm, tw_pending*)> start;  // Runs without the GIL.
  std::function<nb::object(tw_pending)> finish;          // Gives the result, or raises.
};

class PyPending {
 public:
  // The call's finish in C, without a result.
  using Discard = tw_status (*)(tw_pending);

  // Starts what `prepare` gives. As Communicator::enter, but a refusal waits for the finish.
  PyPending(nb::handle comm, const char* call, Discard discard, Arrays arrays,
            const std::function<Startable(const Place&)>& prepare);
  PyPending(PyPending&&) = default;
  PyPending& operator=(PyPending&&) = delete;
  ~PyPending();

  nb::object finish();
  void defer(nb::handle timeout) const;

 private:
  [[nodiscard]] Communicator& communicator() const { return *nb::inst_ptr<Communicator>(comm_); }
  [[nodiscard]] const Dropped::Call& unfinished(const char* call) const;

  nb::object comm_;
  Dropped::Ticket ticket_{1};  // Empty once finished.
  std::function<nb::object(tw_pending)> finish_;
};

// As def_collective, for a `Self` that has a comm_object().
template <class Self, class Function, class... Extra>
void def_start(nb::class_<Self>& type, const char* call, PyPending::Discard discard,
               const char* parameters, const char* doc, Function function, const Extra&... extra) {
  type.def(call, function, extra..., doc);
  type.def(
      call,
      [=](const Self& self, const nb::args& args, const nb::kwargs& kwargs) {
        return PyPending(self.comm_object(), call, discard, {}, [&](const Place&) -> Startable {
          refuse_signature(parameters, args, kwargs);
        });
      },
      doc);
}

}  // namespace tilewire::python
