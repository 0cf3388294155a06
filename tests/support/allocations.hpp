// Counts calls to the C allocator, by taking the place of its entry points.
#pragma once

#include <cstdint>

namespace tilewire::test {

// Over all threads of this process. Stays 0 under a sanitizer, which has an allocator of its own.
uint64_t allocations();

}  // namespace tilewire::test
