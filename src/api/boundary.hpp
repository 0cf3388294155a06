// What every function of the C interface does at its edge.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <span>

#include "base/error.hpp"
#include "base/patience.hpp"
#include "tilewire.h"

namespace tilewire::api {

// Makes the exception being handled this thread's last error.
tw_status report(const char* call) noexcept;

template <class Body>
tw_status guard(const char* call, Body body) {
  try {
    body();
    return TW_OK;
  } catch (const std::exception&) {  // Not all: a cancelled thread must go on unwinding.
    return report(call);
  }
}

template <class T>
T& required(const char* name, T* pointer) {
  if (pointer == nullptr) reject("{} is NULL", name);
  return *pointer;
}

template <class Struct>
Struct& sized(const char* name, Struct* pointer) {
  if (required(name, pointer).struct_size < sizeof(Struct)) {
    reject("{}->struct_size is {}, but must be set to the struct's sizeof", name,
           pointer->struct_size);
  }
  return *pointer;
}

// A program built against a newer header may pass a longer struct, if it sets nothing new.
template <class Struct>
const Struct& options_of(const Struct* pointer, const char* name = "options") {
  constexpr size_t kLongest = 4096;
  const size_t bytes = sized(name, pointer).struct_size;
  const auto is_set = [](char byte) { return byte != 0; };
  if (bytes > kLongest ||
      std::ranges::any_of(
          std::span(reinterpret_cast<const char*>(pointer + 1), bytes - sizeof(Struct)), is_set)) {
    reject("{}->struct_size is {}, with fields set past the {} bytes that tilewire {} knows", name,
           bytes, sizeof(Struct), tw_version());
  }
  return *pointer;
}

// Why a binding refuses a call.
inline Failure rejection(tw_status status, const char* reason) {
  return {status == TW_OUT_OF_MEMORY ? status : TW_INVALID_ARGUMENT,
          reason == nullptr ? "the call was rejected" : reason};
}

inline int64_t timeout_ns(int64_t timeout_ms) {
  if (timeout_ms < 0) reject("timeout_ms is {}, which is negative", timeout_ms);
  return std::min(timeout_ms, kLongestTimeoutMs) * kNsPerMs;
}

}  // namespace tilewire::api
