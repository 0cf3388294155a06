// tilewire.Window.
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>

#include <array>
#include <memory>
#include <tuple>

#include "arrays.hpp"
#include "bindings.hpp"
#include "copy.hpp"
#include "numpy.hpp"
#include "scalars.hpp"
#include "waiting.hpp"

namespace tilewire::python {
namespace {

using nb::literals::operator""_a;

// A shorter copy keeps the GIL: it ends sooner than another thread would hand the GIL back.
constexpr size_t kLongCopyBytes = 64 * 1024;

// The arguments of a put or a get. The library copies plain bytes, so the elements of a strided
// array pass through a packed one, in C order.
class Transfer {
 public:
  Transfer(nb::handle peer_object, nb::handle offset_object, nb::handle array, const char* name,
           Access access)
      : peer(to_integer<int>(peer_object, "peer")),
        offset(to_integer<size_t>(offset_object, "offset")),
        view_(view_of(array, name, access)) {
    data = view_.data;
    bytes = view_.bytes();
    if (view_.contiguous()) return;
    for (size_t axis = 0; access == Access::kWrite && axis < view_.shape.size(); ++axis) {
      if (view_.shape[axis] > 1 && view_.strides[axis] == 0) {
        refuse("{} is broadcast along axis {}, so its elements share memory", name, axis);
      }
    }
    strided_ = numpy::alias(view_);
    packed_ = strided_.attr("copy")();
    data = numpy::view(packed_, name, access).data;
  }

  template <class Copy>
  void run(const Copy& copy) const {
    raise_if_failed(bytes < kLongCopyBytes ? copy() : without_gil(copy));
  }

  // After a get.
  void unpack() const {
    if (packed_) strided_[nb::ellipsis()] = packed_;
  }

  int peer;
  size_t offset;
  void* data = nullptr;
  size_t bytes = 0;

 private:
  View view_;
  nb::object strided_;
  nb::object packed_;
};

class PyWindow {
 public:
  PyWindow(Window window, size_t bytes, int signals)
      : window_(std::move(window)), bytes_(bytes), signals_(signals) {}

  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] int signals() const { return signals_; }
  void close() { window_.reset(); }

  [[nodiscard]] nb::object local() const {
    tw_buffer buffer{};
    void* data = nullptr;
    throw_if_failed(tw_window_data(handle("local"), &buffer, &data));
    return numpy::wrap(Block(Buffer(buffer, data)), numpy::byte_dtype(),
                       std::array{static_cast<int64_t>(bytes_)});
  }

  [[nodiscard]] Region at(nb::handle peer, nb::handle offset, nb::handle nbytes) const {
    const tw_window window = handle("at");
    return locally("at", [&] {
      const int rank = to_integer<int>(peer, "peer");
      Region region{tw_in_window(window, rank, to_integer<size_t>(offset, "offset")), {}};
      if (!nbytes.is_none()) region.bytes = to_integer<size_t>(nbytes, "nbytes");
      return region;
    });
  }

  void put(nb::handle peer, nb::handle offset, nb::handle source) const {
    const Transfer t =
        locally("put", [&] { return Transfer(peer, offset, source, "source", Access::kRead); });
    t.run(
        [&, window = handle("put")] { return tw_put(window, t.peer, t.offset, t.data, t.bytes); });
  }

  void put_signal(nb::handle peer, nb::handle offset, nb::handle source, nb::handle signal) const {
    int index = 0;
    const Transfer t = locally("put_signal", [&] {
      index = to_integer<int>(signal, "signal");
      return Transfer(peer, offset, source, "source", Access::kRead);
    });
    t.run([&, window = handle("put_signal")] {
      return tw_put_signal(window, t.peer, t.offset, t.data, t.bytes, index);
    });
  }

  [[nodiscard]] nb::object get(nb::handle peer, nb::handle offset, nb::handle out) const {
    const Transfer t =
        locally("get", [&] { return Transfer(peer, offset, out, "out", Access::kWrite); });
    t.run(
        [&, window = handle("get")] { return tw_get(window, t.peer, t.offset, t.data, t.bytes); });
    t.unpack();
    return nb::borrow(out);
  }

  void signal(nb::handle peer, nb::handle signal) const {
    const auto [target, index] = locally("signal", [&] {
      return std::pair(to_integer<int>(peer, "peer"), to_integer<int>(signal, "signal"));
    });
    throw_if_failed(tw_signal(handle("signal"), target, index));
  }

  [[nodiscard]] uint64_t wait(nb::handle peer, nb::handle count, nb::handle signal,
                              nb::handle timeout) const {
    int source = TW_ANY_PEER;
    int index = 0;
    uint64_t wanted = 0;
    int64_t timeout_ms = 0;
    locally("wait", [&] {
      // Not -1, which in Python reads as "the last rank".
      if (!peer.is_none()) source = static_cast<int>(integer_in(peer, "peer", 0, INT32_MAX));
      wanted = to_integer<uint64_t>(count, "count");
      index = to_integer<int>(signal, "signal");
      timeout_ms = to_timeout_ms(timeout);
    });
    uint64_t seen = 0;
    raise_if_failed(without_gil([&, window = handle("wait")] {
      return tw_wait(window, source, index, wanted, timeout_ms, &seen);
    }));
    return seen;
  }

  void defer(nb::handle peer, nb::handle count, nb::handle signal, nb::handle timeout) const {
    const auto [source, wanted, index, timeout_ms] = locally("defer", [&] {
      return std::tuple(to_integer<int>(peer, "peer"), to_integer<uint64_t>(count, "count"),
                        to_integer<int>(signal, "signal"), to_timeout_ms(timeout));
    });
    throw_if_failed(tw_window_defer(handle("defer"), source, index, wanted, timeout_ms));
  }

 private:
  [[nodiscard]] tw_window handle(const char* call) const {
    if (!window_) refuse("{}: the window is closed", call);
    return window_.handle();
  }

  Window window_;
  size_t bytes_;
  int signals_;
};

std::unique_ptr<PyWindow> create(Communicator& self, nb::handle nbytes, nb::handle signals) {
  const tw_comm comm = self.handle("window");
  const auto sizes = self.enter("window", {}, [&](const Place&) {
    // Its `local` is a NumPy array, and its transfers are the CPU's.
    if (self.on_gpu()) refuse("a communicator on a GPU has no windows in Python");
    return std::pair(to_integer<size_t>(nbytes, "nbytes"), to_integer<int>(signals, "signals"));
  });
  tw_window made{};
  const tw_status status =
      without_gil([&] { return tw_window_create(comm, sizes.first, sizes.second, &made); });
  Window window(made);
  raise_if_failed(status);
  return std::make_unique<PyWindow>(std::move(window), sizes.first, sizes.second);
}

}  // namespace

void bind_window(nb::module_& module, nb::class_<Communicator>& communicator) {
  nb::class_<PyWindow>(module, "Window", nb::is_weak_referenceable(),
                       "Symmetric memory and its signals. Made by Communicator.window().")
      .def_prop_ro("nbytes", &PyWindow::bytes, "The size of each rank's part.")
      .def_prop_ro("signals", &PyWindow::signals, "The counters from each rank to each rank.")
      .def_prop_ro("local", &PyWindow::local, "This rank's part, as a NumPy array of uint8.")
      .def("at", &PyWindow::at, "peer"_a, "offset"_a = 0, "nbytes"_a = nb::none(),
           nb::keep_alive<0, 1>(),
           "Byte offset of peer's part, as one side of Communicator.copy().")
      .def("put", &PyWindow::put, "peer"_a, "offset"_a, "source"_a,
           "Copy source to byte offset of peer's part, visible after a later signal or barrier.")
      .def("get", &PyWindow::get, "peer"_a, "offset"_a, "out"_a,
           "Fill out from byte offset of peer's part, and return it.")
      .def("put_signal", &PyWindow::put_signal, "peer"_a, "offset"_a, "source"_a, "signal"_a = 0,
           "put(), then signal().")
      .def("signal", &PyWindow::signal, "peer"_a, "signal"_a = 0,
           "Add 1 to a counter of peer. Whoever sees it also sees this thread's earlier puts.")
      .def("wait", &PyWindow::wait, "peer"_a.none(), "count"_a, "signal"_a = 0,
           "timeout"_a = nb::none(),
           "Wait until a counter from peer is at least count, and return it.\n\n"
           "A peer of None means the sum over all ranks. A Timeout here breaks nothing.")
      .def("defer", &PyWindow::defer, "peer"_a.none(), "count"_a, "signal"_a = 0,
           "timeout"_a = nb::none(),
           "In a task: as wait(), but the task waits and its worker goes on.")
      .def("close", &PyWindow::close, "Let go, without waiting. Views of local stay valid.")
      .def("__enter__", [](nb::handle_t<PyWindow> self) { return nb::borrow(self); })
      .def("__exit__", [](PyWindow& self, const nb::args&) { self.close(); })
      .def("__repr__", [](const PyWindow& self) {
        return fmt::format("<tilewire.Window of {} bytes>", self.bytes());
      });
  def_collective(communicator, "window", "nbytes, signals=1",
                 "Collective: nbytes of zeroed memory on every rank, and counters to signal with.",
                 create, "nbytes"_a.none(), "signals"_a.none() = 1, nb::keep_alive<0, 1>());
}

}  // namespace tilewire::python
