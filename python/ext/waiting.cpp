#include "waiting.hpp"

#include <unistd.h>

#include <atomic>

namespace tilewire::python {
namespace {

namespace nb = nanobind;

// Relaxed throughout: the value guards no other data, and changes only across a fork.
std::atomic<unsigned long> main_thread{0};

int run_signal_handlers(void*) {
  // Handlers run only in the main thread, so the others need not queue for the GIL.
  if (PyThread_get_thread_ident() != main_thread.load(std::memory_order_relaxed)) return 0;
  const nb::gil_scoped_acquire gil;
  return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
}

}  // namespace

void resume_python(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    // Before 3.14, Python ends such a thread with pthread_exit. Unwinding on would run destructors
    // without the GIL, and abort the process at the first noexcept frame.
    for (;;) pause();
  }
}

void answer_signals(tw_init_options& options) {
  const nb::object thread = nb::module_::import_("threading").attr("main_thread")();
  main_thread.store(nb::cast<unsigned long>(thread.attr("ident")), std::memory_order_relaxed);
  options.interrupted = run_signal_handlers;
}

}  // namespace tilewire::python
