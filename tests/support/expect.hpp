// Assertions on the status and the message of a call, in the C interface or in the C++ layer.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <type_traits>
#include <vector>

#include "tilewire.hpp"

// `call` returns or throws `status`, and its message holds each of the further arguments.
#define EXPECT_FAILS(call, ...) \
  EXPECT_TRUE(::tilewire::test::failed(STATUS_OF(call), __VA_ARGS__)) << #call
#define EXPECT_OK(call) EXPECT_EQ((call), TW_OK) << tw_last_error()

// The status that `call` returns or throws.
#define STATUS_OF(call) ::tilewire::test::status_of([&] { return (call); })

namespace tilewire::test {

template <class Call>
tw_status status_of(const Call& call) {
  try {
    if constexpr (std::is_same_v<decltype(call()), tw_status>) {
      return call();
    } else {
      call();
      return TW_OK;
    }
  } catch (const Error& error) {
    return error.status();
  }
}

inline bool contains(std::string_view text, std::string_view part) { return text.contains(part); }

template <class... Parts>
testing::AssertionResult failed(tw_status status, tw_status wanted, const Parts&... parts) {
  if (status == TW_OK) return testing::AssertionFailure() << "the call succeeded";
  const std::string message = tw_last_error();
  if (status != wanted) {
    return testing::AssertionFailure()
           << "status " << status << ", not " << wanted << ": " << message;
  }
  for (const std::string& part : std::vector<std::string>{parts...}) {
    if (!contains(message, part)) {
      return testing::AssertionFailure() << "no \"" << part << "\" in: " << message;
    }
  }
  return testing::AssertionSuccess();
}

// A suite that runs with each of these numbers of ranks, which GetParam() gives.
using RankCounts = testing::TestWithParam<int>;
#define FOR_RANK_COUNTS(suite, ...)                                    \
  INSTANTIATE_TEST_SUITE_P(Ranks, suite, testing::Values(__VA_ARGS__), \
                           testing::PrintToStringParamName())

}  // namespace tilewire::test
