#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

namespace tilewire::harness {

// Private memory at its best: aligned, on huge pages where the system grants them, and touched, so
// that no timed round takes a page fault.
class Pages {
 public:
  explicit Pages(size_t bytes) {
    constexpr size_t kHugePage = size_t{2} << 20;
    const size_t rounded = ((bytes / kHugePage) + 1) * kHugePage;
    data_.reset(static_cast<std::byte*>(std::aligned_alloc(kHugePage, rounded)));
    if (!data_) throw std::bad_alloc();
    madvise(data_.get(), rounded, MADV_HUGEPAGE);
    std::memset(data_.get(), 0, bytes);
  }

  [[nodiscard]] std::byte* data() const { return data_.get(); }

 private:
  struct Free {
    void operator()(std::byte* data) const { std::free(data); }  // NOLINT(*-no-malloc)
  };
  std::unique_ptr<std::byte, Free> data_;
};

}  // namespace tilewire::harness
