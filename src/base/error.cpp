#include "base/error.hpp"

#include <fmt/format.h>

#include <cerrno>
#include <new>
#include <system_error>

namespace tilewire {

Failure Failure::current() {
  try {
    throw;
  } catch (const Failure& failure) {
    return failure;
  } catch (const std::bad_alloc&) {
    return {TW_OUT_OF_MEMORY, "out of memory"};
  } catch (const std::exception& error) {
    return {TW_SYSTEM_ERROR, error.what()};
  }
}

void throw_formatted(tw_status status, fmt::string_view format, fmt::format_args args) {
  throw Failure(status, fmt::vformat(format, args));
}

void fail_errno(std::string_view action) {
  const int code = errno;
  fail(code == ENOMEM || code == ENOSPC ? TW_OUT_OF_MEMORY : TW_SYSTEM_ERROR, "cannot {}: {}{}",
       action, std::generic_category().message(code),
       code == EMFILE ? " (raise the limit with ulimit -n)" : "");
}

Failure timeout_of(int rank) { return {TW_TIMEOUT, fmt::format("rank {} timed out", rank), rank}; }

std::string name_ranks(const std::vector<int>& ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0; first < ranks.size();) {
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last < first + 2) last = first;
    text += fmt::format("{}{}", first == 0 ? "" : ", ", ranks[first]);
    if (last != first) text += fmt::format("-{}", ranks[last]);
    first = last + 1;
  }
  return text;
}

}  // namespace tilewire
