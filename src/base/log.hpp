#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <string>
#include <utility>

#include "base/settings.hpp"

namespace tilewire {

// One rank's lines on standard error.
class Log {
 public:
  Log(LogLevel level, int rank) : level_(level), rank_(rank) {}

  template <class... Args>
  void operator()(LogLevel level, fmt::format_string<Args...> format,
                  Args&&... args) const noexcept {
    if (level > level_) return;
    try {
      const std::string text = fmt::format(format, std::forward<Args>(args)...);
      // One call for the whole line, so that the ranks' lines do not mix.
      static_cast<void>(std::fputs(fmt::format("tilewire[{}]: {}\n", rank_, text).c_str(), stderr));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): no line is worth a failure
    }
  }

 private:
  LogLevel level_;
  int rank_;
};

}  // namespace tilewire
