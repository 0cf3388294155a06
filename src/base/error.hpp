// The one exception type inside the library. The C interface turns it into a status and a message.
#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tilewire/types.h"

namespace tilewire {

class Failure : public std::runtime_error {
 public:
  Failure(tw_status status, const std::string& message, int origin = -1)
      : std::runtime_error(message), status_(status), origin_(origin) {}

  [[nodiscard]] tw_status status() const noexcept { return status_; }
  // The rank where a failure that spread began, such as the first one lost; or -1.
  [[nodiscard]] int origin() const noexcept { return origin_; }

  // The exception being handled, whatever its type.
  static Failure current();

 private:
  tw_status status_;
  int origin_;
};

[[noreturn]] void throw_formatted(tw_status status, fmt::string_view format, fmt::format_args args);

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(tw_status status,
                                                 fmt::format_string<Args...> format,
                                                 Args&&... args) {
  throw_formatted(status, format, fmt::make_format_args(args...));
}

template <class... Args>
[[noreturn, gnu::cold]] void reject(fmt::format_string<Args...> format, Args&&... args) {
  fail(TW_INVALID_ARGUMENT, format, std::forward<Args>(args)...);
}

// "cannot <action>: <what errno says>"
[[noreturn]] void fail_errno(std::string_view action);

// The timeout of `rank`, as others report it.
Failure timeout_of(int rank);

// "rank 3", or "ranks 0, 2-5". `ranks` ascends.
std::string name_ranks(const std::vector<int>& ranks);

}  // namespace tilewire
