#include "task.hpp"

#include <nanobind/stl/string.h>

#include <array>
#include <string>
#include <utility>

#include "scalars.hpp"

namespace tilewire::python {
namespace {

using nb::literals::operator""_a;

thread_local const PyTask* running = nullptr;

// Python makes a state each time that a thread of the library's enters it, unless one is kept.
void keep_thread_state() {
  struct Kept {
    Kept() : entered(PyGILState_Ensure()), state(PyEval_SaveThread()) {}
    Kept(const Kept&) = delete;
    Kept& operator=(const Kept&) = delete;
    ~Kept() {
      PyEval_RestoreThread(state);
      PyGILState_Release(entered);
    }
    PyGILState_STATE entered;
    PyThreadState* state;
  };
  if (PyGILState_GetThisThreadState() == nullptr) {
    thread_local const Kept kept;
  }
}

// Runs `call` from the library, whose thread may have an interrupt's exception pending.
template <class Call>
auto in_python(Call call) {
  keep_thread_state();
  const nb::gil_scoped_acquire gil;
  const nb::error_scope pending;
  return call();
}

PyTask& task_of(void* context) { return *nb::inst_ptr<PyTask>(static_cast<PyObject*>(context)); }

const char* run(void* context, tw_task self) {
  return in_python([&] -> const char* {
    PyTask& task = task_of(context);
    const PyTask* outer = std::exchange(running, &task);
    task.result = nb::steal(PyObject_Call(task.function.ptr(), task.arguments.ptr(), nullptr));
    running = outer;
    return task.result ? nullptr : task.raised->keep(self.number, nb::python_error());
  });
}

// As far as Python can tell: only the library knows of a timeout.
bool has_failed(const PyTask& task) {
  const nb::dict& raised = task.raised->by_task;
  return !task.result || (!raised.empty() && raised.contains(task.handle.number));
}

void release(void* context) {
  in_python([&] {
    const nb::object self = nb::steal(static_cast<PyObject*>(context));
    PyTask& task = task_of(context);
    task.function.reset();
    task.arguments.reset();
    if (!task.buffers.empty() && has_failed(task)) {
      // With no memory for this, they are only freed early.
      for (const nb::object& buffer : task.buffers) {
        if (PyList_Append(task.raised->buffers.ptr(), buffer.ptr()) != 0) PyErr_Clear();
      }
    }
    task.buffers.clear();
    task.raised.reset();
  });
}

struct Callback {
  const PyTask* task;  // It ends after the retire.
  nb::object poll;
  nb::object retire;
};

int poll_callback(const tw_condition* condition, uint64_t* /*seen*/) {
  return in_python([&] {
    const auto& callback = *static_cast<Callback*>(condition->context);
    const nb::object answer = nb::steal(PyObject_CallNoArgs(callback.poll.ptr()));
    const int verdict = answer ? PyObject_IsTrue(answer.ptr()) : -1;
    if (verdict < 0) callback.task->raised->keep(callback.task->handle.number, nb::python_error());
    return verdict;
  });
}

void retire_callback(const tw_condition* condition) {
  in_python([&] {
    const std::unique_ptr<Callback> callback(static_cast<Callback*>(condition->context));
    if (callback->retire.is_none() || nb::steal(PyObject_CallNoArgs(callback->retire.ptr())))
      return;
    if (PyErr_ExceptionMatches(PyExc_Exception) != 0) {
      PyErr_WriteUnraisable(callback->retire.ptr());
    } else {
      callback->task->raised->keep(callback->task->handle.number, nb::python_error());  // Ctrl-C
    }
  });
}

void defer_on(nb::handle poll, nb::handle retire, nb::handle timeout) {
  const int64_t timeout_ms = locally("defer", [&] {
    if (running == nullptr) refuse("only a task's function can defer, on the thread that runs it");
    if (!PyCallable_Check(poll.ptr())) refuse("poll must be callable, not {}", class_of(poll));
    if (!retire.is_none() && !PyCallable_Check(retire.ptr())) {
      refuse("retire must be callable, not {}", class_of(retire));
    }
    return to_timeout_ms(timeout);
  });
  auto callback = std::make_unique<Callback>(running, nb::borrow(poll), nb::borrow(retire));
  defer({TW_KIND_USER, poll.ptr(), 1, callback.get(), timeout_ms});
  static_cast<void>(callback.release());  // NOLINT(bugprone-unused-return-value): for the retire
}

// For the collector of cycles: a result may refer to its own task.
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (nb::inst_ready(self)) Py_VISIT(task_of(self).result.ptr());
  return 0;
}

int clear(PyObject* self) {
  if (nb::inst_ready(self)) task_of(self).result = nb::none();
  return 0;
}

}  // namespace

void Raised::forget() {
  by_task.clear();
  buffers.clear();
}

const char* Raised::keep(uint64_t task, const nb::python_error& error) {
  thread_local std::string text;
  // Raising it again must show where it came from.
  if (const nb::object trace = error.traceback()) {
    PyException_SetTraceback(error.value().ptr(), trace.ptr());
  }
  if (!error.matches(PyExc_Exception)) {
    interrupt = nb::borrow(error.value());
    tw_abort(comm);  // As for an interrupt in a wait.
  }
  try {
    by_task.attr("setdefault")(task, error.value());
    text = summary_of(error);
    return text.c_str();
  } catch (const std::exception&) {
    return class_of(error.value());
  }
}

void PyTask::describe(nb::handle_t<PyTask> self, tw_task_spec& spec) {
  spec.function = run;
  spec.release = release;
  spec.context = self.inc_ref().ptr();
}

tw_condition_kind callback_kind() { return {"callback", poll_callback, retire_callback}; }

void bind_task(nb::module_& module) {
  static const std::array<PyType_Slot, 3> kSlots{
      {{Py_tp_traverse, reinterpret_cast<void*>(traverse)},
       {Py_tp_clear, reinterpret_cast<void*>(clear)},
       {}}};
  nb::class_<PyTask>(module, "Task", nb::is_generic(), nb::type_slots(kSlots.data()),
                     "Names a task. Made by Scheduler.submit().")
      .def_prop_ro(
          "number", [](const PyTask& self) { return self.handle.number; },
          "From 1, in the order of submission.")
      .def_prop_ro("name", [](const PyTask& self) { return self.name; })
      .def("__repr__", [](const PyTask& self) {
        return fmt::format("<tilewire.Task {} ({})>", self.handle.number, text_of(self.name));
      });
  module.def(
      "defer", defer_on, "poll"_a.none(), "retire"_a = nb::none(), "timeout"_a = nb::none(),
      "In a task: it will not end before poll() is true.\n\n"
      "retire() is then called exactly once, as it is if the wait fails. Neither may block.");
}

}  // namespace tilewire::python
