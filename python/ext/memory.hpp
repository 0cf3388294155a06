// The two forms in which array memory crosses the binding: a caller's View, and a result's Block.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "errors.hpp"

namespace tilewire::python {

using Shape = std::span<const int64_t>;

// Types from TW_FLOAT16 to this one are those of arrays.
constexpr tw_dtype kLastDtype = TW_FLOAT8_E4M3;

enum class Access { kRead, kWrite };

// A GPU's index, or this for the CPU.
constexpr int kNoGpu = -1;

// Where a call runs, and so where its arrays must be.
struct Place {
  int gpu = kNoGpu;
  void* stream = nullptr;  // A cudaStream_t.
};

// An argument of any array library. `shape` and `strides` point into the array, so they hold only
// until other Python code runs.
struct View {
  void* data = nullptr;
  Shape shape;
  const int64_t* strides = nullptr;
  int64_t stride_unit = 1;  // Bytes.
  int64_t item_bytes = 0;
  tw_dtype dtype{};  // Zero for a type that the library does not compute with.
  nb::object pin;    // Keeps `data` valid, where the argument itself does not.

  [[nodiscard]] int64_t stride_bytes(size_t axis) const { return strides[axis] * stride_unit; }
  [[nodiscard]] int64_t bytes() const {
    int64_t total = item_bytes;
    for (const int64_t extent : shape) total *= extent;
    return total;
  }
  // In C order.
  [[nodiscard]] bool contiguous() const {
    int64_t expected = item_bytes;
    for (size_t axis = shape.size(); axis-- > 0;) {
      if (shape[axis] != 1 && stride_bytes(axis) != expected) return bytes() == 0;
      expected *= shape[axis];
    }
    return true;
  }
};

// A result's strides in items: C order, but with `row_stride` for the first axis unless that is 0.
inline void write_strides(Shape shape, int64_t row_stride, int64_t* strides) {
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  if (row_stride != 0) strides[0] = row_stride;
}

// The memory of a result. Destroying it needs no GIL, so any thread may drop the last view.
class Block {
 public:
  explicit Block(Buffer shared) : shared_(std::move(shared)) {}
  // Memory that lives as long as `owner`.
  Block(const std::shared_ptr<void>& owner, void* data) : borrowed_(owner, data) {}
  // A private copy of `values`.
  explicit Block(std::span<const int64_t> values) : copy_(values.begin(), values.end()) {}

  [[nodiscard]] void* data() {
    if (shared_) return shared_.data();
    return borrowed_ ? borrowed_.get() : copy_.data();
  }

  // Moves this block into a Python object.
  [[nodiscard]] nb::capsule into_owner() && {
    return {new Block(std::move(*this)),
            [](void* block) noexcept { delete static_cast<Block*>(block); }};
  }

 private:
  Buffer shared_;
  std::shared_ptr<void> borrowed_;
  std::vector<int64_t> copy_;
};

}  // namespace tilewire::python
