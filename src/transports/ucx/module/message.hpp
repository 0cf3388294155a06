// The one kind of active message: a header with a few operations, and their payloads as its data.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/hash.hpp"

namespace tilewire::ucx {

// Longer transfers are cut, so that UCX neither splits a message nor allocates to join it.
inline constexpr size_t kMostDataBytes = size_t{256} << 10;

enum class Verb : uint32_t {
  kPut,     // The next `bytes` of the data go to `offset`.
  kMark,    // The word at `offset` becomes `value`.
  kSignal,  // The same, and the rank wakes.
  kGet,     // Asks for `bytes` from `offset`.
  kAnswer,  // The next `bytes` of the data answer the oldest kGet.
};

struct Operation {
  Verb verb = Verb::kPut;
  uint32_t bytes = 0;
  uint64_t offset = 0;
  uint64_t value = 0;
};

struct Header {
  Digest key{};
  uint32_t source = 0;
  uint32_t count = 0;
  uint64_t number = 0;  // of messages from this source to this rank before it
  std::array<Operation, 8> operations{};

  // Only the operations that count travel.
  [[nodiscard]] size_t bytes() const {
    return offsetof(Header, operations) + (count * sizeof(Operation));
  }
};

}  // namespace tilewire::ucx
