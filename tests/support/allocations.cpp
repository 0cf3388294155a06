#include "support/allocations.hpp"

#include <atomic>
#include <cstddef>

namespace {
std::atomic<uint64_t> calls;
}  // namespace

uint64_t tilewire::test::allocations() { return calls; }

#ifndef TILEWIRE_TEST_SANITIZED
#pragma GCC visibility push(default)
// NOLINTBEGIN(misc-use-internal-linkage, readability-inconsistent-declaration-parameter-name)
extern "C" {

void* __libc_malloc(size_t bytes);
void* __libc_calloc(size_t count, size_t bytes);
void* __libc_realloc(void* data, size_t bytes);
void* __libc_memalign(size_t alignment, size_t bytes);

void* malloc(size_t bytes) noexcept {
  ++calls;
  return __libc_malloc(bytes);
}

void* calloc(size_t count, size_t bytes) noexcept {
  ++calls;
  return __libc_calloc(count, bytes);
}

void* realloc(void* data, size_t bytes) noexcept {
  ++calls;
  return __libc_realloc(data, bytes);
}

void* aligned_alloc(size_t alignment, size_t bytes) noexcept {
  ++calls;
  return __libc_memalign(alignment, bytes);
}

}  // extern "C"
// NOLINTEND(misc-use-internal-linkage, readability-inconsistent-declaration-parameter-name)
#pragma GCC visibility pop
#endif
