// Python functions as the library's tasks and conditions.
#pragma once

#include <memory>
#include <vector>

#include "errors.hpp"

namespace tilewire::python {

// What the tasks of one scheduler raised. Needs the GIL.
struct Raised {
  // Keeps `error` for a wait, and returns it as text that lasts until this thread's next call.
  const char* keep(uint64_t task, const nb::python_error& error);
  // Once the library has forgotten the tasks that failed.
  void forget();

  tw_comm comm{};
  nb::dict by_task;
  // Of failed tasks. Freed now, their addresses would cancel the tasks of unrelated, newer arrays.
  nb::list buffers;
  nb::object interrupt;  // KeyboardInterrupt or its like, which ends every wait.
};

// tilewire.Task.
struct PyTask {
  // Sets the functions and the context of `spec`, which must then be submitted, or else released.
  static void describe(nb::handle_t<PyTask> self, tw_task_spec& spec);

  tw_task handle{};
  nb::object name;
  nb::object result;
  // These last until the task ends.
  nb::object function;
  nb::object arguments;
  std::vector<nb::object> buffers;
  std::shared_ptr<Raised> raised;
};

// The kind of tilewire.defer's conditions. It must be a scheduler's first.
tw_condition_kind callback_kind();

void bind_task(nb::module_& module);

}  // namespace tilewire::python
