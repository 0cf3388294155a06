#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <new>
#include <stdexcept>
#include <tilewire.hpp>
#include <utility>

namespace tilewire::harness {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw std::runtime_error(fmt::format(format, std::forward<Args>(args)...));
}

// Prints `error` in one piece, since other ranks share stderr, and gives the exit status.
inline int report_failure(const char* program, const std::exception& error) noexcept {
  std::fprintf(stderr, "%s: %s\n", program, error.what());  // NOLINT(modernize-use-std-print)
  return EXIT_FAILURE;
}

// Collective: runs the local `step`. If it throws on any rank, all ranks throw its reason.
template <class Step>
void together(const Comm& comm, const char* name, const Step& step) {
  try {
    step();
  } catch (const std::bad_alloc&) {
    throw_if_failed(tw_reject(comm.handle(), name, TW_OUT_OF_MEMORY, "out of memory"));
  } catch (const std::exception& error) {
    throw_if_failed(tw_reject(comm.handle(), name, TW_INVALID_ARGUMENT, error.what()));
  }
  comm.barrier();
}

}  // namespace tilewire::harness
