// tilewire's C++ layer: owners for the handles of <tilewire.h>, and exceptions for its statuses.
// That header states what each call does. C++17, header only.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "tilewire.h"

namespace tilewire {  // NOLINT(modernize-concat-nested-namespaces): C++17 cannot
// Keeps these names apart from the library's own in a program that links its objects.
inline namespace owners {

class Error : public std::runtime_error {
 public:
  Error(tw_status status, const char* message, int rank)
      : std::runtime_error(message), status_(status), rank_(rank) {}

  [[nodiscard]] tw_status status() const noexcept { return status_; }
  // The first rank lost, for TW_PEER_LOST; otherwise -1.
  [[nodiscard]] int rank() const noexcept { return rank_; }

 private:
  tw_status status_;
  int rank_;
};

inline void throw_if_failed(tw_status status) {
  if (status != TW_OK) throw Error(status, tw_last_error(), tw_last_error_rank());
}

// A zeroed options or info struct with its `struct_size` set.
template <class Struct>
Struct sized() {
  Struct value{};
  value.struct_size = sizeof(Struct);
  return value;
}

// The sole owner of a handle.
template <class Handle, tw_status (*Release)(Handle)>
class Owned {
 public:
  Owned() = default;
  explicit Owned(Handle handle) noexcept : handle_(handle) {}
  Owned(Owned&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Owned& operator=(Owned&& other) noexcept {
    Release(std::exchange(handle_, std::exchange(other.handle_, {})));
    return *this;
  }
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() { reset(); }

  [[nodiscard]] Handle handle() const noexcept { return handle_; }
  explicit operator bool() const noexcept { return handle_.id != 0; }
  void reset() noexcept {
    if (handle_.id != 0) Release(std::exchange(handle_, {}));
  }

 protected:
  // Unlike reset(), throws if the release fails, and then still owns the handle.
  void release() {
    throw_if_failed(Release(handle_));
    handle_ = {};
  }

 private:
  Handle handle_{};
};

class Buffer : public Owned<tw_buffer, tw_free> {
 public:
  Buffer() = default;
  Buffer(tw_buffer handle, void* data) noexcept : Owned(handle), data_(data) {}

  template <class T = void>
  [[nodiscard]] T* data() const noexcept {
    return *this ? static_cast<T*>(data_) : nullptr;
  }

 private:
  void* data_ = nullptr;
};

// Destroying it neither waits nor cancels.
class Event : public Owned<tw_event, tw_event_destroy> {
 public:
  using Owned::Owned;

  [[nodiscard]] bool test() const {
    int ended = 0;
    throw_if_failed(tw_event_test(handle(), &ended));
    return ended != 0;
  }
  void wait(std::chrono::milliseconds timeout = {}) const {
    throw_if_failed(tw_event_wait(handle(), timeout.count()));
  }
};

class Window : public Owned<tw_window, tw_window_destroy> {
 public:
  using Owned::Owned;

  // This rank's part.
  template <class T = void>
  [[nodiscard]] T* data() const {
    void* data = nullptr;
    throw_if_failed(tw_window_data(handle(), nullptr, &data));
    return static_cast<T*>(data);
  }
  // One side of a Comm::copy.
  [[nodiscard]] tw_location at(int peer, size_t offset = 0) const {
    return tw_in_window(handle(), peer, offset);
  }
  // For a kernel's arguments.
  [[nodiscard]] tw_window_view view() const {
    tw_window_view view{};
    throw_if_failed(tw_describe_window(handle(), &view));
    return view;
  }
  void put(int peer, size_t offset, const void* source, size_t bytes) const {
    throw_if_failed(tw_put(handle(), peer, offset, source, bytes));
  }
  void get(int peer, size_t offset, void* target, size_t bytes) const {
    throw_if_failed(tw_get(handle(), peer, offset, target, bytes));
  }
  void put_signal(int peer, size_t offset, const void* source, size_t bytes, int signal = 0) const {
    throw_if_failed(tw_put_signal(handle(), peer, offset, source, bytes, signal));
  }
  void signal(int peer, int signal = 0) const {
    throw_if_failed(tw_signal(handle(), peer, signal));
  }
  // Returns the count that it saw.
  // NOLINTNEXTLINE(modernize-use-nodiscard): most callers only wait
  uint64_t wait(int peer, uint64_t count, int signal = 0,
                std::chrono::milliseconds timeout = {}) const {
    uint64_t seen = 0;
    throw_if_failed(tw_wait(handle(), peer, signal, count, timeout.count(), &seen));
    return seen;
  }
};

class Comm : public Owned<tw_comm, tw_close> {
 public:
  using Owned::Owned;

  [[nodiscard]] tw_comm_info info() const {
    auto info = sized<tw_comm_info>();
    throw_if_failed(tw_describe_comm(handle(), &info));
    return info;
  }
  [[nodiscard]] tw_sim_info sim_info() const {
    auto info = sized<tw_sim_info>();
    throw_if_failed(tw_describe_sim(handle(), &info));
    return info;
  }
  [[nodiscard]] int rank() const { return info().rank; }
  [[nodiscard]] int size() const { return info().size; }

  void barrier() const { throw_if_failed(tw_barrier(handle())); }
  void abort() const { throw_if_failed(tw_abort(handle())); }
  void check() const { throw_if_failed(tw_check(handle())); }
  void trim() const { throw_if_failed(tw_trim(handle())); }
  void close() { release(); }

  // Empty (false) for a negative color.
  [[nodiscard]] Comm split(int color, int key = 0) const {
    tw_comm part{};
    throw_if_failed(tw_split(handle(), color, key, &part));
    return Comm(part);
  }
  [[nodiscard]] Buffer alloc(size_t bytes) const {
    tw_buffer buffer{};
    void* data = nullptr;
    throw_if_failed(tw_alloc(handle(), bytes, &buffer, &data));
    return {buffer, data};
  }
  [[nodiscard]] Window window(size_t bytes, int signals = 1) const {
    tw_window window{};
    throw_if_failed(tw_window_create(handle(), bytes, signals, &window));
    return Window(window);
  }

  [[nodiscard]] Event copy(const tw_transfer* transfers, size_t count) const {
    tw_event event{};
    throw_if_failed(tw_copy(handle(), transfers, count, &event));
    return Event(event);
  }
  // Each side is an address or a Window::at.
  template <class Target, class Source>
  [[nodiscard]] Event copy(const Target& target, const Source& source, size_t bytes) const {
    const tw_transfer transfer{target_at(target), source_at(source), bytes};
    return copy(&transfer, 1);
  }
  // NOLINTNEXTLINE(modernize-use-nodiscard): some callers only start it
  tw_copy_engine_info start_copy_engine() const {
    auto info = sized<tw_copy_engine_info>();
    throw_if_failed(tw_copy_engine_start(handle(), &info));
    return info;
  }
  void stop_copy_engine() const { throw_if_failed(tw_copy_engine_stop(handle())); }

 private:
  static tw_location target_at(void* address) { return tw_at_address(address); }
  static tw_location source_at(const void* address) { return tw_at_address(address); }
  static tw_location target_at(const tw_location& location) { return location; }
  static tw_location source_at(const tw_location& location) { return location; }
};

inline tw_unique_id unique_id() {
  tw_unique_id id{};
  throw_if_failed(tw_unique_id_create(&id));
  return id;
}

inline Comm init(const tw_init_options& options) {
  tw_comm comm{};
  throw_if_failed(tw_init(&options, &comm));
  return Comm(comm);
}

// Joins the ranks that the launcher started.
inline Comm init(std::chrono::milliseconds timeout = {}) {
  auto options = sized<tw_init_options>();
  options.timeout_ms = timeout.count();
  return init(options);
}

// Joins the ranks that hold `id`.
inline Comm init(const tw_unique_id& id, int rank, int size,
                 std::chrono::milliseconds timeout = {}) {
  auto options = sized<tw_init_options>();
  options.timeout_ms = timeout.count();
  options.id = &id;
  options.rank = rank;
  options.size = size;
  return init(options);
}

// Reset `buffer` to give up the rows early and keep the plan.
struct Dispatched {
  tw_matrix rows{};
  Buffer buffer;
  const int64_t* counts = nullptr;
  Owned<tw_plan, tw_plan_destroy> plan;
};

inline tw_ep_options ep_options(int64_t num_experts, int64_t hidden, int64_t top_k,
                                tw_dtype dtype) {
  auto options = sized<tw_ep_options>();
  options.num_experts = num_experts;
  options.hidden = hidden;
  options.top_k = top_k;
  options.dtype = dtype;
  return options;
}

class ExpertParallel : public Owned<tw_ep, tw_ep_destroy> {
 public:
  ExpertParallel(const Comm& comm, const tw_ep_options& options)
      : Owned(create(comm, options)), comm_(comm.handle()) {}

  [[nodiscard]] std::vector<int32_t> local_experts() const {
    const int32_t* experts = nullptr;
    int64_t count = 0;
    throw_if_failed(tw_ep_local_experts(handle(), &experts, &count));
    return {experts, experts + count};
  }

  [[nodiscard]] Dispatched dispatch(const tw_matrix& x, const tw_matrix& expert_ids,
                                    const std::optional<tw_matrix>& weights = {}) const {
    tw_dispatched d{};
    throw_if_failed(
        tw_dispatch(comm_, handle(), &x, &expert_ids, weights ? &*weights : nullptr, &d));
    return {d.rows, Buffer(d.buffer, d.rows.data), d.counts, decltype(Dispatched::plan)(d.plan)};
  }

  void combine(const tw_matrix& y, const Dispatched& dispatched, const tw_matrix& out,
               const std::optional<tw_matrix>& weights = {}) const {
    throw_if_failed(tw_combine(comm_, handle(), dispatched.plan.handle(), &y,
                               weights ? &*weights : nullptr, &out));
  }

 private:
  static tw_ep create(const Comm& comm, const tw_ep_options& options) {
    tw_ep ep{};
    throw_if_failed(tw_ep_create(comm.handle(), &options, &ep));
    return ep;
  }

  tw_comm comm_;
};

}  // namespace owners
}  // namespace tilewire
