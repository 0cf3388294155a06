// Failures on their way from C++ to Python.
#pragma once

#include <fmt/format.h>
#include <nanobind/nanobind.h>

#include <string>
#include <tilewire.hpp>
#include <utility>

namespace tilewire::python {

namespace nb = nanobind;

// Refuses an argument. `locally` or Communicator::enter adds the call's name.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(TW_INVALID_ARGUMENT, fmt::format(format, std::forward<Args>(args)...).c_str(), -1);
}

// str(object) in UTF-8.
std::string text_of(nb::handle object);

// "list", "numpy.ndarray" and so on.
inline const char* class_of(nb::handle object) { return Py_TYPE(object.ptr())->tp_name; }

// "TypeError: the first line of its message".
std::string summary_of(const nb::python_error& error);

// The Python exception of its status.
nb::object exception_of(const Error& error);

// Raises the Python exception for this thread's last failed call, unless `status` is TW_OK.
void raise_if_failed(tw_status status);

// Only inside a catch block: fails `call` on this rank with the exception in hand.
[[noreturn]] void fail_locally(const char* call);

// Only inside a catch block: the exception in hand as a reason to refuse a collective call. One
// such as KeyboardInterrupt breaks `comm` instead, and is thrown on.
Error current_refusal(tw_comm comm);

// Only inside a catch block: fails `call` on every rank with the exception in hand.
[[noreturn]] void fail_collectively(tw_comm comm, const char* call);

// Runs `prepare`, which reads the arguments of a local call.
template <class Prepare>
auto locally(const char* call, const Prepare& prepare) {
  try {
    return prepare();
  } catch (const std::exception&) {
    fail_locally(call);
  }
}

// Makes tilewire::Error arrive as the class of its status.
void bind_errors();

}  // namespace tilewire::python
