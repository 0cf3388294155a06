#include "communicator.hpp"

#include <fmt/ranges.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <unordered_set>

#include "arrays.hpp"
#include "device_array.hpp"
#include "numpy.hpp"
#include "scalars.hpp"
#include "torch.hpp"
#include "waiting.hpp"

namespace tilewire::python {
namespace {

using nb::literals::operator""_a;

// Guarded by the GIL. Never destroyed, since a communicator may outlive static destructors.
std::unordered_set<Communicator*>& open_communicators() {
  static auto* const open = new std::unordered_set<Communicator*>;
  return *open;
}

tw_status try_close(Comm& comm) {
  try {
    comm.close();
    return TW_OK;
  } catch (const Error& error) {
    return error.status();
  }
}

int gpu_of(const tw_comm_info& info) {
  return std::string_view(info.device) == "cuda" ? info.device_index : kNoGpu;
}

void close_all() {
  // close() lets other threads run, so no iterator is kept across it.
  while (!open_communicators().empty()) (*open_communicators().begin())->close();
}

// Binds a call that takes nothing but the handle. It may block.
auto plain_call(const char* call, tw_status (*function)(tw_comm)) {
  return [call, function](const Communicator& self) {
    const tw_comm comm = self.handle(call);
    raise_if_failed(without_gil([&] { return function(comm); }));
  };
}

template <class Field>
auto info_field(const char* name, Field tw_comm_info::* field) {
  return [name, field](const Communicator& self) {
    auto info = sized<tw_comm_info>();
    throw_if_failed(tw_describe_comm(self.handle(name), &info));
    return info.*field;
  };
}

std::string device(const Communicator& self) {
  const char* const kind = info_field("device", &tw_comm_info::device)(self);
  return self.on_gpu() ? fmt::format("{}:{}", kind, self.gpu()) : kind;
}

void barrier(Communicator& self) {
  const tw_comm comm = self.handle("barrier");
  self.enter("barrier", {}, [](const Place&) {});
  raise_if_failed(without_gil([&] { return tw_barrier(comm); }));
}

void check(const Communicator& self) {
  const tw_comm comm = self.handle("check");
  self.keep_following_own();
  raise_if_failed(without_gil([&] { return tw_check(comm); }));
}

void synchronize(Communicator& self) {
  const tw_comm comm = self.handle("synchronize");
  self.place_for({});
  raise_if_failed(without_gil([&] { return tw_synchronize(comm); }));
}

void set_stream(Communicator& self, nb::handle stream) {
  const uintptr_t address = locally("set_stream", [&] {
    if (!self.on_gpu()) refuse("only a communicator on a GPU has a stream");
    return to_integer<uintptr_t>(stream, "stream");
  });
  self.set_stream(std::bit_cast<void*>(address));
}

std::unique_ptr<Communicator> split(Communicator& self, nb::handle color, nb::handle key) {
  const tw_comm comm = self.handle("split");
  const auto order = self.enter("split", {}, [&](const Place&) {
    return std::pair(color.is_none() ? -1 : to_integer<int>(color, "color"),
                     to_integer<int>(key, "key"));
  });
  tw_comm made{};
  const tw_status status =
      without_gil([&] { return tw_split(comm, order.first, order.second, &made); });
  Comm part(made);
  raise_if_failed(status);
  return part ? std::make_unique<Communicator>(std::move(part)) : nullptr;
}

nb::object empty_on_gpu(Communicator& self, Shape shape, nb::handle dtype) {
  const tw_dtype type = to_dtype(dtype);
  const bool is_torch = torch::is_dtype(dtype);
  // The block may just have been freed, and be in use until the communicator's stream gets here.
  if (is_torch && !self.closed()) {
    torch::start_cuda();
    self.follow_torch();
  }
  Block block(self.allocate(shape, tw_dtype_size(type)));
  return is_torch ? torch::wrap(std::move(block), type, shape, self.gpu())
                  : device_array(self, std::move(block), type, shape);
}

nb::object empty(Communicator& self, nb::handle shape, nb::handle dtype) {
  return locally("empty", [&] {
    const std::vector<int64_t> extents = to_shape(shape);
    if (self.on_gpu()) return empty_on_gpu(self, extents, dtype);
    if (torch::is_dtype(dtype)) {
      const tw_dtype type = to_dtype(dtype);
      return torch::wrap(Block(self.allocate(extents, tw_dtype_size(type))), type, extents, kNoGpu);
    }
    const nb::object type = numpy::dtype_from(dtype);
    const int64_t item_bytes = numpy::item_bytes(type);
    if (item_bytes == 0) refuse("dtype is {}, which has no size", text_of(type));
    return numpy::wrap(Block(self.allocate(extents, item_bytes)), type, extents);
  });
}

std::string repr(const Communicator& self) {
  return fmt::format("<tilewire.Communicator rank {} of {}{}>", self.rank(), self.size(),
                     self.closed() ? ", closed" : "");
}

}  // namespace

Communicator::Communicator(Comm comm)
    : comm_(std::move(comm)), rank_(comm_.rank()), size_(comm_.size()), gpu_(gpu_of(comm_.info())) {
  open_communicators().insert(this);
}

Communicator::~Communicator() {
  open_communicators().erase(this);
  const nb::error_scope unwinding;  // That exception is no interrupt.
  // Closing finishes copies. On sim it also waits for any task's step, which may need the GIL.
  if (without_gil([&] { return try_close(comm_); }) != TW_OK) in_flight_.abandon();
  dropped_.finish_before();
  if (PyErr_Occurred() != nullptr) PyErr_WriteUnraisable(nullptr);  // From a signal handler.
}

tw_comm Communicator::handle(const char* call) const {
  if (closed()) refuse("{}: the communicator is closed", call);
  return comm_.handle();
}

void Communicator::close() {
  try {
    if (!closed()) keep_following_own();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): closing must still succeed
  }
  open_communicators().erase(this);
  Comm closing = std::move(comm_);
  InFlight ending;
  ending.take_over(in_flight_);
  // A thread that waits on this communicator may need the GIL before it can leave.
  const tw_status status = without_gil([&] { return try_close(closing); });
  if (status == TW_OK) {
    dropped_.finish_before();
  } else {
    comm_ = std::move(closing);
    in_flight_.take_over(ending);
  }
  raise_if_failed(status);
}

void Communicator::set_stream(void* stream) const {
  const tw_comm comm = handle("set_stream");
  torch_thread_.reset();
  if (stream_ == stream) return;
  raise_if_failed(without_gil([&] { return tw_set_stream(comm, stream); }));
  stream_ = stream;
}

void Communicator::follow_torch() const {
  set_stream(torch::current_stream(gpu_));
  torch_thread_ = std::this_thread::get_id();
}

Place Communicator::place_on_gpu(Arrays arrays) {
  const auto needs_a_stream = [](nb::handle array) {
    return !numpy::is_array(array) && nb::hasattr(array, "__dlpack__");
  };
  if (arrays.size() == 0 ? torch_thread_.has_value()
                         : std::ranges::any_of(arrays, torch::is_tensor)) {
    follow_torch();
  } else if (!stream_ && std::ranges::any_of(arrays, needs_a_stream)) {
    set_stream(nullptr);
  }
  return {gpu_, stream_.value_or(nullptr)};
}

Buffer Communicator::allocate(std::span<const int64_t> shape, int64_t item_bytes) const {
  if (closed()) refuse("the communicator is closed");
  // Extents of 0 are counted as 1, because strides must not overflow either.
  int64_t bytes = item_bytes;
  bool is_empty = false;
  for (const int64_t extent : shape) {
    is_empty |= extent == 0;
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes)) {
      refuse("shape [{}] has more bytes than 64 bits can count", fmt::join(shape, ", "));
    }
  }
  return comm_.alloc(is_empty ? 0 : bytes);
}

void refuse_signature(const char* parameters, const nb::args& args, const nb::kwargs& kwargs) {
  std::vector<std::string> given;
  for (const nb::handle value : args) given.emplace_back(class_of(value));
  for (const auto [keyword, value] : kwargs) {
    given.push_back(fmt::format("{}={}", text_of(keyword), class_of(value)));
  }
  refuse("the arguments must match ({}), but are ({})", parameters, fmt::join(given, ", "));
}

nb::class_<Communicator> bind_communicator(nb::module_& module) {
  nb::class_<Communicator> type(module, "Communicator", nb::is_weak_referenceable(),
                                "A group of ranks. Made by tilewire.init() or split().");
  type.def_prop_ro("rank", &Communicator::rank, "This rank, from 0.")
      .def_prop_ro("size", &Communicator::size, "The number of ranks.")
      .def_prop_ro("closed", &Communicator::closed)
      .def_prop_ro(
          "timeout",
          [timeout_ms = info_field("timeout", &tw_comm_info::timeout_ms)](
              const Communicator& self) { return static_cast<double>(timeout_ms(self)) / 1000; },
          "The longest that any one wait may last, in seconds.")
      .def_prop_ro("threads", info_field("threads", &tw_comm_info::threads),
                   "Threads that share a large batch on this rank, the caller's included.")
      .def_prop_ro("device", device, "What runs the kernels: 'cpu', 'sim', 'cuda:0' and so on.")
      .def_prop_ro("hosts", info_field("hosts", &tw_comm_info::hosts),
                   "How many hosts the ranks are on.")
      .def_prop_ro("host", info_field("host", &tw_comm_info::host),
                   "This rank's host. Hosts are numbered in the order of their lowest ranks.")
      .def_prop_ro("transport", info_field("transport", &tw_comm_info::transport),
                   "'shm' or, between hosts, 'ucx/tcp' or 'ucx/rdma'.")
      .def_prop_ro("sms", info_field("sms", &tw_comm_info::sms),
                   "The most SMs that a kernel of this rank uses on its GPU; otherwise 0.")
      .def_prop_ro("used_bytes", info_field("used_bytes", &tw_comm_info::used_bytes),
                   "This rank's shared memory in live results, windows, plans and staging.")
      .def_prop_ro("cached_bytes", info_field("cached_bytes", &tw_comm_info::cached_bytes),
                   "This rank's shared memory that is free and kept for reuse.")
      .def_prop_ro("grow_count", info_field("grow_count", &tw_comm_info::grow_count),
                   "How often this rank has asked the system for more shared memory.")
      .def("abort", plain_call("abort", tw_abort),
           "Break the communicator, from any thread: calls fail on every rank.")
      .def("check", check, "Raise what the next call would if the communicator is broken.")
      .def("synchronize", synchronize,
           "Wait for this rank's calls on its GPU, if any, then check().")
      .def("set_stream", set_stream, "stream"_a.none(),
           "Put later calls on the cudaStream_t with this address, behind the earlier ones.\n\n"
           "Calls on torch tensors need none of this: they go on torch's current stream.")
      .def("trim", plain_call("trim", tw_trim), "Give the cached shared memory back to the system.")
      .def("empty", empty, "shape"_a.none(), "dtype"_a.none(),
           "An uninitialised array that peers on this host read directly. Not collective.\n\n"
           "It is a torch tensor if dtype is a torch type. Otherwise it is a NumPy array or,\n"
           "on a GPU, a DeviceArray.")
      .def("close", &Communicator::close,
           "Finish this rank's copies and leave, waiting for no peer. Results stay valid.\n\n"
           "Started calls that have not ended are aborted.")
      .def("__enter__", [](nb::handle_t<Communicator> self) { return nb::borrow(self); })
      .def("__exit__", [](Communicator& self, const nb::args&) { self.close(); })
      .def("__repr__", repr);
  def_collective(type, "barrier", "", "Collective: return once every rank has called it.", barrier);
  def_collective(type, "split", "color, key=0",
                 "Collective: ranks of one color form a new communicator, ordered by key.\n\n"
                 "A color that is negative or None joins none and gives None.",
                 split, "color"_a.none(), "key"_a.none() = 0);

  nb::module_::import_("atexit").attr("register")(nb::cpp_function(close_all));
  return type;
}

}  // namespace tilewire::python
