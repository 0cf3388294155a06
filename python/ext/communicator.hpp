// tilewire.Communicator, and how the other classes bind collective calls on it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <thread>

#include "errors.hpp"
#include "in_flight.hpp"
#include "memory.hpp"

namespace tilewire::python {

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

  [[nodiscard]] int gpu() const { return gpu_; }
  [[nodiscard]] bool on_gpu() const { return gpu_ != kNoGpu; }

  // Readies a call on `arrays`. On a GPU it goes on torch's current stream if any is a tensor, and
  // otherwise on the stream of the call before it.
  [[nodiscard]] Place place_for(std::initializer_list<nb::handle> arrays) {
    return on_gpu() ? place_on_gpu(arrays) : Place{};
  }
  // Both put the later calls on a stream, behind the earlier ones.
  void set_stream(void* stream) const;
  void follow_torch() const;
  // Readies a call without arrays, which follows torch if the call before it did. A graph may have
  // been replayed on another stream than it was captured on.
  void keep_following() const {
    if (torch_thread_) follow_torch();
  }
  // The same for a call that any thread may make, whose stream counts only if it made that call.
  void keep_following_own() const {
    if (torch_thread_ == std::this_thread::get_id()) follow_torch();
  }

  // Shared memory for a C-contiguous array.
  [[nodiscard]] Buffer allocate(std::span<const int64_t> shape, int64_t item_bytes) const;

  // Fails `call` on every rank because `args` and `kwargs` do not match its `parameters`.
  void reject_signature(const char* call, const char* parameters, const nb::args& args,
                        const nb::kwargs& kwargs) const;

  [[nodiscard]] const Communicator& communicator() const { return *this; }

 private:
  Place place_on_gpu(std::initializer_list<nb::handle> arrays);

  Comm comm_;
  int rank_;
  int size_;
  int gpu_;
  // Notes of the library's state: its stream, and the thread whose torch stream that is.
  mutable std::optional<void*> stream_;
  mutable std::optional<std::thread::id> torch_thread_;
  InFlight in_flight_;
};

// Binds a collective call of `Self`, which has a communicator(). Its parameters must all be handles
// that take None, so that the function itself sees every bad value. A second overload catches
// missing and unknown arguments, for which a TypeError here would leave the peers waiting.
template <class Self, class Function, class... Extra>
void def_collective(nb::class_<Self>& type, const char* call, const char* parameters,
                    const char* doc, Function function, const Extra&... extra) {
  type.def(call, function, extra..., doc);
  type.def(
      call,
      [call, parameters](const Self& self, const nb::args& args, const nb::kwargs& kwargs) {
        self.communicator().reject_signature(call, parameters, args, kwargs);
      },
      doc);
}

nb::class_<Communicator> bind_communicator(nb::module_& module);

}  // namespace tilewire::python
