#include "support/noise.hpp"

#include <cstring>

namespace tilewire::test {
namespace {

// Whether `visit(offset, word, bytes)` holds for each word of the pattern; the last may be short.
template <class Visit>
bool for_all_words(uint64_t seed, size_t bytes, const Visit& visit) {
  const uint64_t step = noise(seed, 1) | 1;
  uint64_t word = noise(seed);
  size_t offset = 0;
  for (; offset + sizeof(word) <= bytes; offset += sizeof(word), word += step) {
    if (!visit(offset, word, sizeof(word))) return false;
  }
  return offset == bytes || visit(offset, word, bytes - offset);
}

}  // namespace

std::vector<std::byte> pattern(uint64_t seed, size_t bytes) {
  std::vector<std::byte> data(bytes);
  fill_pattern(data.data(), seed, bytes);
  return data;
}

void fill_pattern(void* data, uint64_t seed, size_t bytes) {
  for_all_words(seed, bytes, [=](size_t offset, uint64_t word, size_t length) {
    std::memcpy(static_cast<std::byte*>(data) + offset, &word, length);
    return true;
  });
}

bool has_pattern(const void* data, uint64_t seed, size_t bytes) {
  return for_all_words(seed, bytes, [=](size_t offset, uint64_t word, size_t length) {
    return std::memcmp(static_cast<const std::byte*>(data) + offset, &word, length) == 0;
  });
}

}  // namespace tilewire::test
