// Reads a descriptor as strictly as is documented: each field once, and all other bits are 0.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/error.hpp"

namespace tilewire::sim {

// A fault is thrown as a Failure whose message lacks its subject, the entry.
template <size_t Size>
class Fields {
 public:
  explicit Fields(const std::array<uint8_t, Size>& bytes) : rest_(bytes) {}

  // `bits` bits, from bit `shift` of the little-endian number at byte `offset`.
  uint64_t take(size_t offset, size_t bits, size_t shift = 0) {
    uint64_t value = 0;
    for (size_t got = 0, bit = (offset * 8) + shift; got < bits;) {
      const size_t count = std::min(bits - got, 8 - (bit % 8));
      const auto mask = static_cast<uint8_t>(((1U << count) - 1) << (bit % 8));
      uint8_t& byte = rest_.at(bit / 8);
      value |= static_cast<uint64_t>(byte & mask) >> (bit % 8) << got;
      byte &= ~mask;
      got += count;
      bit += count;
    }
    return value;
  }

  void expect(const char* field, uint64_t wanted, size_t offset, size_t bits, size_t shift = 0) {
    if (const uint64_t value = take(offset, bits, shift); value != wanted) {
      fail(TW_DEVICE_FAULT, "has {} {}, not {}", field, value, wanted);
    }
  }

  void expect_no_more() const {
    const auto* set = std::ranges::find_if(rest_, [](uint8_t byte) { return byte != 0; });
    if (set != rest_.end()) {
      fail(TW_DEVICE_FAULT, "has {} in byte {}, which must be 0", *set, set - rest_.begin());
    }
  }

 private:
  std::array<uint8_t, Size> rest_;
};

}  // namespace tilewire::sim
