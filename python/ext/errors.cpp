#include "errors.hpp"

#include <cstring>
#include <new>

#include "waiting.hpp"

namespace tilewire::python {
namespace {

const char* class_name(tw_status status) {
  switch (status) {
    case TW_INVALID_ARGUMENT:
      return "InvalidArgument";
    case TW_MISMATCH:
      return "Mismatch";
    case TW_TIMEOUT:
      return "Timeout";
    case TW_PEER_LOST:
      return "PeerLost";
    case TW_ABORTED:
    case TW_INTERRUPTED:  // By now only the reason why the communicator is broken.
      return "Aborted";
    case TW_OUT_OF_MEMORY:
      return "OutOfMemory";
    case TW_DEVICE_FAULT:
      return "DeviceFault";
    case TW_TASK_FAILED:
      return "TaskFailed";
    default:
      return "Error";
  }
}

// The exception in hand as a status and a reason. Rethrows KeyboardInterrupt and its like.
Error current_failure() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return {error.matches(PyExc_MemoryError) ? TW_OUT_OF_MEMORY : TW_INVALID_ARGUMENT,
            ("reading the arguments raised " + summary_of(error)).c_str(), -1};
  } catch (const std::bad_alloc&) {
    return {TW_OUT_OF_MEMORY, "the process is out of memory", -1};
  } catch (const std::exception& error) {
    return {TW_INVALID_ARGUMENT, error.what(), -1};
  }
}

}  // namespace

std::string text_of(nb::handle object) {
  const nb::bytes text(nb::str(object).attr("encode")("utf-8", "backslashreplace"));
  return {text.c_str(), text.size()};
}

std::string summary_of(const nb::python_error& error) {
  const std::string message = text_of(error.value());
  return fmt::format("{}: {}", class_of(error.value()), message.substr(0, message.find('\n')));
}

nb::object exception_of(const Error& error) {
  const nb::object type = nb::module_::import_("tilewire._errors").attr(class_name(error.status()));
  // A message may quote the environment, or have been cut inside a character.
  const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
      error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "replace"));
  if (!message) throw nb::python_error();
  return error.status() == TW_PEER_LOST ? type(message, error.rank()) : type(message);
}

void raise_if_failed(tw_status status) {
  // What a signal handler raised during the wait comes first.
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  throw_if_failed(status);
}

void fail_locally(const char* call) {
  const Error failure = current_failure();
  throw Error(failure.status(), fmt::format("{}: {}", call, failure.what()).c_str(),
              failure.rank());
}

Error current_refusal(tw_comm comm) {
  try {
    return current_failure();
  } catch (const nb::python_error&) {
    tw_abort(comm);  // As for an interrupt in the wait: this rank will not take part.
    throw;
  }
}

void fail_collectively(tw_comm comm, const char* call) {
  const Error failure = current_refusal(comm);
  // Any other status means a broken communicator, which tw_reject then reports itself.
  const tw_status status =
      failure.status() == TW_OUT_OF_MEMORY ? TW_OUT_OF_MEMORY : TW_INVALID_ARGUMENT;
  raise_if_failed(without_gil([&] { return tw_reject(comm, call, status, failure.what()); }));
  throw Error(failure);
}

void bind_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      const nb::object value = exception_of(error);
      PyErr_SetObject(value.type().ptr(), value.ptr());
    }
  });
}

}  // namespace tilewire::python
