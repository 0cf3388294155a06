#include "cuda/mirror.hpp"

#include <stdexcept>

namespace tilewire::test {

Mirror::Mirror(Gpu& gpu, const Array& array, bool shared)
    : gpu_(&gpu),
      bytes_(array.bytes().size()),
      first_(static_cast<std::byte*>(array.matrix().data) - array.bytes().data()),
      values_(gpu.allocate(bytes_)),
      private_(shared ? nullptr : gpu.allocate(bytes_)),
      shared_(shared ? gpu.comm.alloc(bytes_) : Buffer()),
      matrix_(array.matrix()) {
  matrix_.data = start() + first_;
}

void Mirror::set_values(const Array& array) const {
  if (array.bytes().size() != bytes_) throw std::logic_error("a mirror cannot change its shape");
  gpu_->upload(values_.get(), array.bytes().data(), bytes_);
}

void Mirror::read_into(const Array& array) const {
  gpu_->download(array.bytes().data(), start(), bytes_);
}

}  // namespace tilewire::test
