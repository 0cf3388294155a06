// What a Python thread does while it waits in the library.
#pragma once

#include <nanobind/nanobind.h>
#include <tilewire.h>

namespace tilewire::python {

// Takes back the GIL. Once the interpreter is shutting down, a daemon thread stays here for good.
void resume_python(PyThreadState* state);

// Runs `call`, which returns a status and does not throw, while other Python threads go on.
template <class Call>
tw_status without_gil(const Call& call) {
  PyThreadState* const state = PyEval_SaveThread();
  const tw_status status = call();
  resume_python(state);
  return status;
}

// Lets Python's signal handlers run during the waits of the communicator that `options` make. What
// a handler raises ends the wait, and is left pending for raise_if_failed.
void answer_signals(tw_init_options& options);

}  // namespace tilewire::python
