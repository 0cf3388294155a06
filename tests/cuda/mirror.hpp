// An Array's twin in the GPU's memory, with the same layout and guard bytes.
#pragma once

#include "cuda/gpu.hpp"
#include "support/array.hpp"

namespace tilewire::test {

// It keeps its values in a second block, so that a stream can write them with no help from the
// host, as the kernel before a call would.
class Mirror {
 public:
  Mirror() = default;
  // In memory from tw_alloc if `shared`. Its contents are undefined until write().
  Mirror(Gpu& gpu, const Array& array, bool shared = false);

  [[nodiscard]] const tw_matrix& matrix() const { return matrix_; }
  // The first element of what write() copies.
  [[nodiscard]] const void* values() const { return values_.get() + first_; }

  // These wait for the stream. `array` is shaped as the first was.
  void set_values(const Array& array) const;
  void read_into(const Array& array) const;

  // These only enqueue.
  void write() const { gpu_->copy(start(), values_.get(), bytes_); }
  void scribble() const { gpu_->scribble(start(), bytes_); }

 private:
  [[nodiscard]] std::byte* start() const {
    return shared_ ? shared_.data<std::byte>() : private_.get();
  }

  const Gpu* gpu_ = nullptr;
  size_t bytes_ = 0;
  ptrdiff_t first_ = 0;
  DeviceBytes values_;
  DeviceBytes private_;
  Buffer shared_;
  tw_matrix matrix_{};
};

}  // namespace tilewire::test
