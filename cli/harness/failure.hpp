#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <stdexcept>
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

}  // namespace tilewire::harness
