// tilewire.Scheduler.
#include <nanobind/stl/string.h>

#include <array>
#include <memory>
#include <unordered_set>
#include <vector>

#include "arrays.hpp"
#include "bindings.hpp"
#include "copy.hpp"
#include "scalars.hpp"
#include "task.hpp"
#include "waiting.hpp"

namespace tilewire::python {
namespace {

using nb::literals::operator""_a;

// Every scheduler that has threads, by handle. Guarded by the GIL, and never destroyed.
struct Registry {
  std::unordered_set<uint64_t> open;
  std::vector<tw_scheduler> orphans;  // dropped by their own tasks, where closing is refused
  bool exiting = false;
};

Registry& registry() {
  static auto* const all = new Registry;
  return *all;
}

// Its tasks need the GIL to end.
tw_status destroy(tw_scheduler scheduler) {
  if (registry().open.erase(scheduler.id) == 0) return TW_OK;
  const tw_status status = without_gil([&] { return tw_scheduler_destroy(scheduler); });
  if (status != TW_OK) registry().open.insert(scheduler.id);
  return status;
}

void destroy_or_orphan(tw_scheduler scheduler) {
  if (destroy(scheduler) != TW_OK) registry().orphans.push_back(scheduler);
}

// No thread of the library's may enter Python while that shuts down.
void destroy_all() {
  registry().exiting = true;
  for (const uint64_t id : std::unordered_set(registry().open)) destroy({id});
}

// Calls `each` with the items of a list or tuple, or else with the one thing given.
template <class Each>
void for_each_of(nb::handle things, Each each) {
  if (PyList_Check(things.ptr()) || PyTuple_Check(things.ptr())) {
    for (const nb::handle thing : nb::tuple(things)) each(thing);
  } else if (!things.is_none()) {
    each(things);
  }
}

const PyTask& to_task(nb::handle object, const char* name) {
  if (!nb::isinstance<PyTask>(object)) refuse("{} must be a Task, not {}", name, class_of(object));
  return *nb::inst_ptr<PyTask>(object);
}

// From an array's lowest byte to its highest. Any other object stands for itself.
tw_span span_of(nb::handle object, const char* name, std::vector<nb::object>& keep) {
  keep.push_back(nb::borrow(object));
  if (nb::isinstance<Region>(object))
    refuse("{} takes a slice of Window.local, not a Region", name);
  // Standing for themselves, these would silently order nothing.
  if (PyGen_Check(object.ptr()) || PyDictValues_Check(object.ptr())) {
    refuse("{} takes a list of arrays, not a {}", name, class_of(object));
  }
  if (!PyObject_CheckBuffer(object.ptr()) && !nb::hasattr(object, "__dlpack__")) {
    return {object.ptr(), 1};
  }
  View view = view_of(object, name, Access::kRead);
  if (view.pin) keep.push_back(std::move(view.pin));
  if (view.bytes() == 0) return {};
  int64_t low = 0;
  int64_t high = view.item_bytes;
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    const int64_t reach = (view.shape[axis] - 1) * view.stride_bytes(axis);
    (reach < 0 ? low : high) += reach;
  }
  return {static_cast<const char*>(view.data) + low, static_cast<size_t>(high - low)};
}

[[noreturn]] void raise_object(const nb::object& exception) {
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

class PyScheduler {
 public:
  PyScheduler(nb::handle comm, nb::handle workers) : comm_(nb::borrow(comm)) {
    auto options = sized<tw_scheduler_options>();
    locally("Scheduler", [&] {
      if (!nb::isinstance<Communicator>(comm)) {
        refuse("comm must be a Communicator, not {}", class_of(comm));
      }
      if (registry().exiting) refuse("Python is shutting down");
      if (!workers.is_none()) {
        options.workers = static_cast<int>(integer_in(workers, "workers", 1, INT32_MAX));
      }
    });
    for (const tw_scheduler orphan : std::exchange(registry().orphans, {})) {
      destroy_or_orphan(orphan);
    }
    const tw_condition_kind kind = callback_kind();
    options.kinds = &kind;
    options.kind_count = 1;
    raised_->comm = nb::cast<const Communicator&>(comm).handle("Scheduler");
    raise_if_failed(
        without_gil([&] { return tw_scheduler_create(raised_->comm, &options, &handle_); }));
    registry().open.insert(handle_.id);
  }
  PyScheduler(const PyScheduler&) = delete;
  PyScheduler& operator=(const PyScheduler&) = delete;
  ~PyScheduler() { destroy_or_orphan(handle_); }

  [[nodiscard]] nb::object submit(nb::handle function, const nb::args& arguments, nb::handle after,
                                  nb::handle reads, nb::handle writes, nb::handle name, bool manual,
                                  nb::handle timeout) const {
    nb::object made = nb::cast(PyTask{});
    PyTask& task = *nb::inst_ptr<PyTask>(made);
    std::vector<tw_task> inputs;
    std::vector<tw_span> read;
    std::vector<tw_span> written;
    auto spec = sized<tw_task_spec>();
    locally("submit", [&] {
      if (!PyCallable_Check(function.ptr())) {
        refuse("function must be callable, not {}", class_of(function));
      }
      for_each_of(after, [&](nb::handle x) { inputs.push_back(to_task(x, "after").handle); });
      for_each_of(reads, [&](nb::handle x) { read.push_back(span_of(x, "reads", task.buffers)); });
      for_each_of(writes,
                  [&](nb::handle x) { written.push_back(span_of(x, "writes", task.buffers)); });
      task.name = name.is_none() ? name_of(function) : nb::borrow(name);
      if (!nb::isinstance<nb::str>(task.name)) refuse("name must be a str, not {}", class_of(name));
      spec.name = PyUnicode_AsUTF8(task.name.ptr());
      if (spec.name == nullptr) throw nb::python_error();
      spec.timeout_ms = to_timeout_ms(timeout);
      if (!manual && spec.timeout_ms != 0) refuse("timeout is only for a manual task");
    });
    task.function = nb::borrow(function);
    task.arguments = arguments;
    task.raised = raised_;
    spec.after = inputs.data();
    spec.after_count = inputs.size();
    spec.reads = read.data();
    spec.read_count = read.size();
    spec.writes = written.data();
    spec.write_count = written.size();
    spec.manual = manual ? 1 : 0;

    const tw_scheduler scheduler = handle("submit");
    PyTask::describe(made, spec);
    const tw_status status = tw_task_submit(scheduler, &spec, &task.handle);
    if (status != TW_OK) made.dec_ref();
    throw_if_failed(status);
    return made;
  }

  // NOLINTNEXTLINE(modernize-use-nodiscard): most callers only wait
  nb::object wait(nb::handle which, nb::handle timeout) const {
    const PyTask* task = nullptr;
    const int64_t timeout_ms = locally("wait", [&] {
      if (!which.is_none()) task = &to_task(which, "task");
      return to_timeout_ms(timeout);
    });
    tw_task culprit{};
    const tw_status status = without_gil([&, scheduler = handle("wait")] {
      return tw_task_wait(scheduler, task ? &task->handle : nullptr, timeout_ms, &culprit);
    });
    // Dropping exceptions can run Python code, which may replace the library's last error.
    const Error failure(status, status == TW_OK ? "" : tw_last_error(), tw_last_error_rank());
    if (PyErr_Occurred() != nullptr) throw nb::python_error();  // from a signal handler
    if (raised_->interrupt) raise_object(std::exchange(raised_->interrupt, {}));
    if (status == TW_OK) return task ? task->result : nb::none();

    const nb::object cause = raised_->by_task.attr("get")(culprit.number);
    if (task == nullptr && culprit.number != 0) raised_->forget();
    if (cause.is_none()) throw Error(failure);
    if (task == nullptr || task->handle.number == culprit.number) raise_object(cause);
    const nb::object cancelled = exception_of(failure);
    cancelled.attr("__cause__") = cause;
    raise_object(cancelled);
  }

  void complete(nb::handle which, nb::handle error) const {
    std::string reason;
    const tw_task task = locally("complete", [&] {
      if (PyExceptionInstance_Check(error.ptr())) {
        reason = fmt::format("{}: {}", class_of(error), text_of(error));
      } else if (!error.is_none()) {
        refuse("error must be an exception, not {}", class_of(error));
      }
      return to_task(which, "task").handle;
    });
    throw_if_failed(
        tw_task_complete(handle("complete"), task, error.is_none() ? nullptr : reason.c_str()));
    // No wait can see the failure before this, since it needs the GIL.
    if (!error.is_none()) raised_->by_task.attr("setdefault")(task.number, error);
  }

  void close() const {
    throw_if_failed(destroy(handle_));
    raised_->forget();
  }

  void exit(nb::handle type, const nb::args& /*rest*/) const {
    // As for Ctrl-C in a wait. Closing would otherwise sit out the waits of running functions.
    if (!closed() && PyErr_GivenExceptionMatches(type.ptr(), PyExc_KeyboardInterrupt) != 0) {
      tw_abort(raised_->comm);
    }
    try {
      if (type.is_none() && !closed()) wait(nb::none(), nb::none());
    } catch (const std::exception&) {
      close();
      throw;
    }
    close();
  }

  [[nodiscard]] bool closed() const { return !registry().open.contains(handle_.id); }

  // For the collector of cycles: an exception's traceback leads to the frame that holds `self`.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    const Raised& raised = *nb::inst_ptr<PyScheduler>(self)->raised_;
    Py_VISIT(raised.by_task.ptr());
    Py_VISIT(raised.buffers.ptr());
    return 0;
  }

 private:
  static nb::object name_of(nb::handle function) {
    nb::object name = nb::getattr(function, "__name__", nb::none());
    return nb::isinstance<nb::str>(name) ? name : nb::str(class_of(function));
  }

  [[nodiscard]] tw_scheduler handle(const char* call) const {
    if (closed()) refuse("{}: the scheduler is closed", call);
    return handle_;
  }

  nb::object comm_;
  std::shared_ptr<Raised> raised_ = std::make_shared<Raised>();
  tw_scheduler handle_{};
};

}  // namespace

void bind_scheduler(nb::module_& module) {
  bind_task(module);
  static const std::array<PyType_Slot, 2> kSlots{
      {{Py_tp_traverse, reinterpret_cast<void*>(PyScheduler::traverse)}, {}}};
  nb::class_<PyScheduler>(module, "Scheduler", nb::is_weak_referenceable(),
                          nb::type_slots(kSlots.data()),
                          "A graph of tasks, and the workers that run it.")
      .def(nb::init<nb::handle, nb::handle>(), "comm"_a.none(), "workers"_a = nb::none(),
           "At most comm.threads workers, one of which is the thread in wait().")
      .def("submit", &PyScheduler::submit, "function"_a.none(), "args"_a, "after"_a = nb::none(),
           "reads"_a = nb::none(), "writes"_a = nb::none(), "name"_a = nb::none(),
           "manual"_a = false, "timeout"_a = nb::none(),
           "Add a task that calls function(*args), and return its Task.\n\n"
           "It follows the tasks in after, and earlier ones whose reads and writes conflict with\n"
           "its own. A manual task ends only after complete(), for which it waits up to timeout.")
      .def(
          "wait", &PyScheduler::wait, "task"_a = nb::none(), "timeout"_a = nb::none(),
          "Run tasks until task has ended, and return what its function did; or until all have.\n\n"
          "Raises what the task raised, or TaskFailed if it was cancelled.")
      .def("complete", &PyScheduler::complete, "task"_a.none(), "error"_a = nb::none(),
           "Let a manual task end, from any thread. With an exception, it fails.")
      .def("close", &PyScheduler::close, "Cancel what has not ended, and let go of the workers.")
      .def_prop_ro("closed", &PyScheduler::closed)
      .def("__enter__", [](nb::handle_t<PyScheduler> self) { return nb::borrow(self); })
      .def("__exit__", &PyScheduler::exit, "type"_a.none(), "args"_a);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(destroy_all));
}

}  // namespace tilewire::python
