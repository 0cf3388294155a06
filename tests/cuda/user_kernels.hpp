// Kernels as a user would write and launch them, compiled by nvcc.
#pragma once

#include <cstdint>

#include "tilewire.hpp"

namespace tilewire::test {

// examples/all_reduce.hpp, over this many values and with this many signals.
inline constexpr size_t kReducedValues = 4000;
inline constexpr int kReduceSignals = 4;
void launch_all_reduce(const Comm& comm, const Window& window, float* values, uint64_t round);

// Copies `bytes` by a channel into the next rank's window, and signals. Then it waits, as a
// deferred condition, until the rank before has signalled `count` times.
void launch_pass_on(const Comm& comm, const Window& window, const void* source, size_t bytes,
                    uint64_t count);

}  // namespace tilewire::test
