// Data that any rank can work out from a few numbers, so that each can check the others'.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tilewire::test {

// A hash of its arguments, in their order.
template <class... Numbers>
constexpr uint64_t noise(Numbers... numbers) {
  uint64_t state = 0;
  for (const uint64_t number : {static_cast<uint64_t>(numbers)...}) {
    state = (state + number + 1) * 0x9e3779b97f4a7c15;
    state = (state ^ state >> 29) * 0xbf58476d1ce4e5b9;
    state ^= state >> 32;
  }
  return state;
}

// Bytes that differ by `seed` and by position.
std::vector<std::byte> pattern(uint64_t seed, size_t bytes);
void fill_pattern(void* data, uint64_t seed, size_t bytes);
bool has_pattern(const void* data, uint64_t seed, size_t bytes);

}  // namespace tilewire::test
