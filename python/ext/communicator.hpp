// tilewire.Communicator, and how the other classes bind collective calls on it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <thread>

#include "dropped.hpp"
#include "errors.hpp"
#include "in_flight.hpp"
#include "memory.hpp"

namespace tilewire::python {

using Arrays = std::initializer_list<nb::handle>;

// Every member needs the GIL.
class Communicator {
 public:
  explicit Communicator(Comm comm);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  // Raises if the communicator is closed.
  [[nodiscard]] tw_comm handle(const char* call) const;
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool closed() const { return !comm_; }
  void close();
  [[nodiscard]] InFlight& in_flight() { return in_flight_; }
  [[nodiscard]] Dropped& dropped() { return dropped_; }

  [[nodiscard]] int gpu() const { return gpu_; }
  [[nodiscard]] bool on_gpu() const { return gpu_ != kNoGpu; }

  // The way into every blocking collective call. Runs `prepare(place)`, which reads its arguments.
  // The peers are already waiting, so a failure takes the call's place rather than skip it.
  template <class Prepare>
  auto enter(const char* call, Arrays arrays, const Prepare& prepare) {
    const tw_comm comm = handle(call);
    if (!dropped_.empty()) {
      dropped_.finish_before();
      raise_if_failed(TW_OK);
    }
    try {
      return prepare(place_for(arrays));
    } catch (const std::exception&) {
      fail_collectively(comm, call);
    }
  }

  // Readies a call on `arrays`. On a GPU it goes on torch's current stream if any is a tensor, and
  // otherwise on the stream of the call before it. A call without arrays follows torch if that one
  // did, since a graph may have been replayed on another stream than it was captured on.
  Place place_for(Arrays arrays) { return on_gpu() ? place_on_gpu(arrays) : Place{}; }
  // Both put the later calls on a stream, behind the earlier ones.
  void set_stream(void* stream) const;
  void follow_torch() const;
  // Readies a local call that any thread may make, whose stream counts only if it made the last.
  void keep_following_own() const {
    if (torch_thread_ == std::this_thread::get_id()) follow_torch();
  }

  // Shared memory for a C-contiguous array.
  [[nodiscard]] Buffer allocate(std::span<const int64_t> shape, int64_t item_bytes) const;

  [[nodiscard]] Communicator& communicator() { return *this; }

 private:
  Place place_on_gpu(Arrays arrays);

  Comm comm_;
  int rank_;
  int size_;
  int gpu_;
  // Notes of the library's state: its stream, and the thread whose torch stream that is.
  mutable std::optional<void*> stream_;
  mutable std::optional<std::thread::id> torch_thread_;
  InFlight in_flight_;
  Dropped dropped_;
};

// Refuses a call because `args` and `kwargs` do not match its `parameters`.
[[noreturn]] void refuse_signature(const char* parameters, const nb::args& args,
                                   const nb::kwargs& kwargs);

// Binds a collective call of `Self`, which has a communicator(). Its parameters must all be handles
// that take None, so that the function itself sees every bad value. A second overload catches
// missing and unknown arguments, for which a TypeError here would leave the peers waiting.
template <class Self, class Function, class... Extra>
void def_collective(nb::class_<Self>& type, const char* call, const char* parameters,
                    const char* doc, Function function, const Extra&... extra) {
  type.def(call, function, extra..., doc);
  type.def(
      call,
      [call, parameters](Self& self, const nb::args& args, const nb::kwargs& kwargs) {
        self.communicator().enter(
            call, {}, [&](const Place&) { refuse_signature(parameters, args, kwargs); });
      },
      doc);
}

nb::class_<Communicator> bind_communicator(nb::module_& module);

}  // namespace tilewire::python
