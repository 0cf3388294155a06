// Nameless shared memory: it needs no /dev/shm, and vanishes with its last user.
#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "base/fork.hpp"

namespace tilewire::shm {

// Memory is reserved and given back in units of a huge page.
inline constexpr size_t kChunkBytes = size_t{2} << 20;

// Owns a range of addresses.
class Mapping {
 public:
  Mapping() = default;
  Mapping(char* data, size_t bytes) : data_(data), bytes_(bytes) {}
  Mapping(Mapping&& other) noexcept : data_(other.data_), bytes_(std::exchange(other.bytes_, 0)) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  [[nodiscard]] char* data() const { return data_; }
  [[nodiscard]] size_t bytes() const { return bytes_; }

  // A forked child then does not keep this memory alive.
  void withhold_from_children() const;

  // Splits off the first `bytes`.
  Mapping take_front(size_t bytes);

 private:
  char* data_ = nullptr;
  size_t bytes_ = 0;
};

// How large this process can afford each of `ranks` segments to be, up to `wanted`.
size_t affordable_bytes(size_t wanted, size_t ranks);

// A sparse file of `bytes` that can never shrink under those who map it.
Fd create_segment(size_t bytes);

// Maps the first `bytes` of each segment, side by side. In place of one that is -1 there is a
// single page of private memory.
std::vector<Mapping> map_segments(std::span<const int> segments, size_t bytes);

// Backs whole chunks with pages, huge ones if possible, so that touching them cannot raise SIGBUS.
void reserve_pages(const Fd& segment, const Mapping& mapping, size_t offset, size_t bytes);

void release_pages(const Fd& segment, size_t offset, size_t bytes) noexcept;

}  // namespace tilewire::shm
