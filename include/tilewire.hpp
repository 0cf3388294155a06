// tilewire's C++ layer: owners for the handles of <tilewire.h>, and exceptions for its statuses.
// That header states what each call does. C++17, header only.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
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
    const Owned replaced(std::exchange(handle_, std::exchange(other.handle_, {})));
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
  // For a call that releases the handle itself.
  Handle take() noexcept { return std::exchange(handle_, {}); }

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

// Destroying it neither waits nor cancels, unless an exception does so: that is about to free the
// copies' memory too, so it waits.
class Event : public Owned<tw_event, tw_event_destroy> {
 public:
  using Owned::Owned;
  Event() = default;
  Event(Event&&) = default;
  Event& operator=(Event&&) = default;
  ~Event() {
    if (*this && std::uncaught_exceptions() != 0) tw_event_wait(handle(), 0);
  }

  [[nodiscard]] bool test() const {
    int ended = 0;
    throw_if_failed(tw_event_test(handle(), &ended));
    return ended != 0;
  }
  void wait(std::chrono::milliseconds timeout = {}) const {
    throw_if_failed(tw_event_wait(handle(), timeout.count()));
  }
  // In a task: makes the task wait instead of its worker.
  void defer(std::chrono::milliseconds timeout = {}) const {
    throw_if_failed(tw_event_defer(handle(), timeout.count()));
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
  // In a task: makes the task wait instead of its worker.
  void defer(int peer, uint64_t count, int signal = 0,
             std::chrono::milliseconds timeout = {}) const {
    throw_if_failed(tw_window_defer(handle(), peer, signal, count, timeout.count()));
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
  // `stream` is a cudaStream_t.
  void set_stream(void* stream) const { throw_if_failed(tw_set_stream(handle(), stream)); }
  void synchronize() const { throw_if_failed(tw_synchronize(handle())); }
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

  // For a kernel's arguments.
  [[nodiscard]] tw_queue_view queue_pairs(int count = 1) const {
    tw_queue_view view{};
    throw_if_failed(tw_queue_pairs(handle(), count, &view));
    return view;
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

inline tw_cuda_info describe_cuda() {
  auto info = sized<tw_cuda_info>();
  throw_if_failed(tw_describe_cuda(&info));
  return info;
}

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

// Leads combine back to the tokens.
using Plan = Owned<tw_plan, tw_plan_destroy>;

// Reset `buffer` to give up the rows early and keep the plan.
struct Dispatched {
  // Takes over the handles.
  static Dispatched adopt(const tw_dispatched& d) noexcept {
    return {d.rows, Buffer(d.buffer, d.rows.data), d.counts, Plan(d.plan), d.scales};
  }

  tw_matrix rows{};
  Buffer buffer;
  const int64_t* counts = nullptr;
  Plan plan;
  tw_matrix scales{};  // With `fp8_dispatch`.
};

// A call that has started. Destroying it unfinished waits for the call, which uses the caller's
// memory, and drops its result or its error. So declare it after that memory.
template <tw_status (*Discard)(tw_pending)>
class Pending : public Owned<tw_pending, Discard> {
 public:
  using Owned<tw_pending, Discard>::Owned;

  // In a task: it will not end before the call has.
  void defer(std::chrono::milliseconds timeout = {}) const {
    throw_if_failed(tw_pending_defer(this->handle(), timeout.count()));
  }

 protected:
  void finished(tw_status status) {
    if (status != TW_UNSUPPORTED) this->take();  // See tw_dispatch_finish.
    throw_if_failed(status);
  }
};

inline tw_status discard_dispatch(tw_pending pending) {
  return tw_dispatch_finish(pending, nullptr);
}

class PendingDispatch : public Pending<discard_dispatch> {
 public:
  using Pending::Pending;

  [[nodiscard]] Dispatched finish() {
    tw_dispatched d{};
    finished(tw_dispatch_finish(handle(), &d));
    return Dispatched::adopt(d);
  }
};

class PendingCombine : public Pending<tw_combine_finish> {
 public:
  using Pending::Pending;

  void finish() { finished(tw_combine_finish(handle())); }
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
    throw_if_failed(tw_dispatch(comm_, handle(), &x, &expert_ids, or_null(weights), &d));
    return Dispatched::adopt(d);
  }
  [[nodiscard]] PendingDispatch dispatch_start(const tw_matrix& x, const tw_matrix& expert_ids,
                                               const std::optional<tw_matrix>& weights = {}) const {
    tw_pending pending{};
    throw_if_failed(
        tw_dispatch_start(comm_, handle(), &x, &expert_ids, or_null(weights), &pending));
    return PendingDispatch(pending);
  }

  // For rows that the caller has dispatched by other means.
  [[nodiscard]] Plan plan(int64_t tokens, const tw_matrix& origins,
                          const std::optional<tw_matrix>& weights = {}) const {
    tw_plan plan{};
    throw_if_failed(tw_plan_create(comm_, handle(), tokens, &origins, or_null(weights), &plan));
    return Plan(plan);
  }

  void combine(const tw_matrix& y, const Plan& plan, const tw_matrix& out,
               const std::optional<tw_matrix>& weights = {}) const {
    throw_if_failed(tw_combine(comm_, handle(), plan.handle(), &y, or_null(weights), &out));
  }
  void combine(const tw_matrix& y, const Dispatched& dispatched, const tw_matrix& out,
               const std::optional<tw_matrix>& weights = {}) const {
    combine(y, dispatched.plan, out, weights);
  }
  [[nodiscard]] PendingCombine combine_start(const tw_matrix& y, const Plan& plan,
                                             const tw_matrix& out,
                                             const std::optional<tw_matrix>& weights = {}) const {
    tw_pending pending{};
    throw_if_failed(
        tw_combine_start(comm_, handle(), plan.handle(), &y, or_null(weights), &out, &pending));
    return PendingCombine(pending);
  }
  [[nodiscard]] PendingCombine combine_start(const tw_matrix& y, const Dispatched& dispatched,
                                             const tw_matrix& out,
                                             const std::optional<tw_matrix>& weights = {}) const {
    return combine_start(y, dispatched.plan, out, weights);
  }

 private:
  static const tw_matrix* or_null(const std::optional<tw_matrix>& matrix) {
    return matrix ? &*matrix : nullptr;
  }
  static tw_ep create(const Comm& comm, const tw_ep_options& options) {
    tw_ep ep{};
    throw_if_failed(tw_ep_create(comm.handle(), &options, &ep));
    return ep;
  }

  tw_comm comm_;
};

// How to run a task, as in TaskSpec("sum").reads(x, bytes).writes(&total, sizeof(total)).
class TaskSpec {
 public:
  TaskSpec() = default;
  explicit TaskSpec(std::string name) : name_(std::move(name)) {}

  TaskSpec& after(tw_task task) {
    after_.push_back(task);
    return *this;
  }
  TaskSpec& reads(const void* data, size_t bytes) {
    reads_.push_back({data, bytes});
    return *this;
  }
  TaskSpec& writes(const void* data, size_t bytes) {
    writes_.push_back({data, bytes});
    return *this;
  }
  // It does not end before Scheduler::complete.
  TaskSpec& manual(std::chrono::milliseconds timeout = {}) {
    manual_ = timeout;
    return *this;
  }

 private:
  friend class Scheduler;

  std::string name_;
  std::vector<tw_task> after_;
  std::vector<tw_span> reads_;
  std::vector<tw_span> writes_;
  std::optional<std::chrono::milliseconds> manual_;
};

// Destroying it cancels what has not ended, so declare it after what its tasks use.
class Scheduler : public Owned<tw_scheduler, tw_scheduler_destroy> {
 public:
  explicit Scheduler(const Comm& comm, int workers = 0,
                     const std::vector<tw_condition_kind>& kinds = {})
      : Owned(create(comm, workers, kinds)) {}

  // `function` takes nothing or its own tw_task, and lives until the task has ended. What it throws
  // fails the task, with that message.
  template <class Function>
  // NOLINTNEXTLINE(modernize-use-nodiscard): most callers wait for all
  tw_task submit(const TaskSpec& how, Function function) const {
    auto body = std::make_unique<Body<Function>>(how.name_, std::move(function));
    auto spec = sized<tw_task_spec>();
    spec.function = Body<Function>::run;
    spec.context = body.get();
    spec.release = [](void* context) { delete static_cast<Body<Function>*>(context); };
    spec.name = body->name.empty() ? nullptr : body->name.c_str();
    spec.after = how.after_.data();
    spec.after_count = how.after_.size();
    spec.reads = how.reads_.data();
    spec.read_count = how.reads_.size();
    spec.writes = how.writes_.data();
    spec.write_count = how.writes_.size();
    spec.manual = how.manual_ ? 1 : 0;
    spec.timeout_ms = how.manual_ ? how.manual_->count() : 0;
    tw_task task{};
    throw_if_failed(tw_task_submit(handle(), &spec, &task));
    static_cast<void>(body.release());  // NOLINT(bugprone-unused-return-value): the task's now
    return task;
  }
  template <class Function>
  // NOLINTNEXTLINE(modernize-use-nodiscard): as above
  tw_task submit(Function function) const {
    return submit({}, std::move(function));
  }

  void wait(tw_task task, std::chrono::milliseconds timeout = {}) const {
    throw_if_failed(tw_task_wait(handle(), &task, timeout.count(), nullptr));
  }
  // For all tasks.
  void wait(std::chrono::milliseconds timeout = {}) const {
    throw_if_failed(tw_task_wait(handle(), nullptr, timeout.count(), nullptr));
  }
  void complete(tw_task task, const char* failure = nullptr) const {
    throw_if_failed(tw_task_complete(handle(), task, failure));
  }

 private:
  template <class Function>
  struct Body {
    Body(std::string title, Function work) : name(std::move(title)), function(std::move(work)) {}

    static const char* run(void* context, [[maybe_unused]] tw_task self) {
      Body& body = *static_cast<Body*>(context);
      try {
        if constexpr (std::is_invocable_v<Function&, tw_task>) {
          body.function(self);
        } else {
          body.function();
        }
        return nullptr;
      } catch (const std::exception& error) {
        body.thrown = std::current_exception();
        return error.what();
      } catch (...) {
        if (!std::current_exception()) throw;  // A cancelled thread must go on unwinding.
        return "it threw something that is no std::exception";
      }
    }

    std::string name;
    Function function;
    std::exception_ptr thrown;  // Keeps the message alive.
  };

  static tw_scheduler create(const Comm& comm, int workers,
                             const std::vector<tw_condition_kind>& kinds) {
    auto options = sized<tw_scheduler_options>();
    options.workers = workers;
    options.kinds = kinds.data();
    options.kind_count = kinds.size();
    tw_scheduler scheduler{};
    throw_if_failed(tw_scheduler_create(comm.handle(), &options, &scheduler));
    return scheduler;
  }
};

// In a task: it will not end before `condition` holds.
inline void defer(const tw_condition& condition) { throw_if_failed(tw_defer(&condition)); }

// The same, until `*counter` is at least `expected`.
inline void defer(const uint64_t* counter, uint64_t expected,
                  std::chrono::milliseconds timeout = {}) {
  defer({TW_KIND_COUNTER, counter, expected, nullptr, timeout.count()});
}

}  // namespace owners
}  // namespace tilewire
