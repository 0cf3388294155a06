// Schedulers, their tasks, and deferring.
#include "scheduler/scheduler.hpp"

#include "api/boundary.hpp"
#include "api/handles.hpp"
#include "scheduler/worker.hpp"

using namespace tilewire;
using api::guard;
using api::handles;
using api::required;
using scheduler::Scheduler;
using scheduler::Worker;

namespace {

// The table of handles would cost more than a submission does, so each thread remembers its last
// scheduler. If that has been destroyed since, it is only a shell, which refuses the call itself.
struct Recent {
  uint64_t id = 0;
  Scheduler* scheduler = nullptr;
  uint32_t fork_depth = 0;
  bool exiting = false;
};
thread_local Recent recent;  // Needs no destructor, so calls still work while the thread exits.

void remember(uint64_t id, std::shared_ptr<Scheduler> scheduler) {
  if (recent.exiting) return;
  thread_local struct Owner {
    ~Owner() { recent = {.exiting = true}; }
    std::shared_ptr<Scheduler> scheduler;
  } owner;
  recent = {id, scheduler.get(), fork_depth()};
  owner.scheduler = std::move(scheduler);
}

// `use` must not call the user's code, which might replace the scheduler remembered.
template <class Use>
auto with_scheduler(tw_scheduler handle, Use use) {
  const Recent known = recent;
  // Only a child's one thread ever changes the depth, so this read needs no lock.
  if (known.id == handle.id && known.scheduler != nullptr && known.fork_depth == fork_depth()) {
    return use(*known.scheduler);
  }
  const auto found = handles().schedulers.get(handle.id);
  remember(handle.id, found);
  return use(*found);
}

template <class T>
std::span<const T> list_of(const char* name, const T* items, size_t count) {
  if (items == nullptr && count != 0) reject("{} is NULL, but its count is {}", name, count);
  return {items, count};
}

void check_spans(const char* name, const tw_span* spans, size_t count) {
  for (const tw_span& span : list_of(name, spans, count)) {
    if (span.bytes > UINTPTR_MAX - reinterpret_cast<uintptr_t>(span.data)) {
      reject("{}[{}] has {} bytes, which run past the last address", name, &span - spans,
             span.bytes);
    }
  }
}

}  // namespace

tw_status tw_scheduler_create(tw_comm comm, const tw_scheduler_options* options,
                              tw_scheduler* scheduler) {
  return guard("scheduler", [&] {
    required("scheduler", scheduler) = {};
    const auto chosen = options == nullptr ? tw_scheduler_options{} : api::options_of(options);
    if (chosen.workers < 0) reject("workers is {}, which is negative", chosen.workers);
    scheduler->id = handles().schedulers.add(
        std::make_shared<Scheduler>(handles().comms.get(comm.id), chosen.workers,
                                    list_of("kinds", chosen.kinds, chosen.kind_count)));
  });
}

tw_status tw_scheduler_destroy(tw_scheduler scheduler) {
  return guard("scheduler_destroy", [&] {
    if (scheduler.id != 0 && scheduler::Shift::any()) {
      handles().schedulers.get(scheduler.id)->check_outside();
    }
    if (recent.id == scheduler.id) remember(0, nullptr);
    if (const auto closing = handles().schedulers.release(scheduler.id)) closing->close();
  });
}

tw_status tw_task_submit(tw_scheduler scheduler, const tw_task_spec* spec, tw_task* task) {
  return guard("submit", [&] {
    if (required("spec", spec).struct_size != sizeof(*spec)) api::options_of(spec, "spec");
    list_of("after", spec->after, spec->after_count);
    check_spans("reads", spec->reads, spec->read_count);
    check_spans("writes", spec->writes, spec->write_count);
    const int64_t timeout_ns = api::timeout_ns(spec->timeout_ms);
    const tw_task made =
        with_scheduler(scheduler, [&](Scheduler& self) { return self.submit(*spec, timeout_ns); });
    if (task != nullptr) *task = made;  // Last, since it may be what `after` points to.
  });
}

tw_status tw_task_wait(tw_scheduler scheduler, const tw_task* task, int64_t timeout_ms,
                       tw_task* culprit) {
  tw_task found{};
  const tw_status status = guard("wait", [&] {
    handles().schedulers.get(scheduler.id)->wait(task, api::timeout_ns(timeout_ms), found);
  });
  if (culprit != nullptr) *culprit = found;
  return status;
}

tw_status tw_task_complete(tw_scheduler scheduler, tw_task task, const char* failure) {
  return guard("complete", [&] {
    with_scheduler(scheduler, [&](Scheduler& self) { self.complete(task, failure); });
  });
}

tw_status tw_defer(const tw_condition* condition) {
  return guard("defer", [&] {
    const int64_t timeout_ns = api::timeout_ns(required("condition", condition).timeout_ms);
    Worker::current().defer(
        [&](const scheduler::Kinds& kinds) { return kinds.plain(*condition, timeout_ns); });
  });
}

tw_status tw_window_defer(tw_window window, int peer, int signal, uint64_t count,
                          int64_t timeout_ms) {
  return guard("defer", [&] {
    Worker::current().defer([&](const scheduler::Kinds& kinds) {
      return kinds.signal(handles().windows.get(window.id), peer, signal, count,
                          api::timeout_ns(timeout_ms));
    });
  });
}

tw_status tw_event_defer(tw_event event, int64_t timeout_ms) {
  return guard("defer", [&] {
    Worker::current().defer([&](const scheduler::Kinds& kinds) {
      return kinds.copy(handles().events.get(event.id), api::timeout_ns(timeout_ms));
    });
  });
}

tw_status tw_pending_defer(tw_pending pending, int64_t timeout_ms) {
  return guard("defer", [&] {
    Worker::current().defer([&](const scheduler::Kinds& kinds) {
      const api::Pending started = handles().pendings.get(pending.id);
      return kinds.call(*started.comm, *started.call, api::timeout_ns(timeout_ms));
    });
  });
}
