// The CPU's row operations: SerialOps' results, from the best instruction set that the CPU has.
#pragma once

#include <cstddef>

#include "tilewire/types.h"

namespace tilewire::cpu {

// Whether a core's batch, reads and writes together, is better written past the cache.
bool outgrows_cache(size_t batch_bytes);

// These change how fast a sum is, and never its result.
struct SumHints {
  bool stream = false;
  const tw_term* next = nullptr;  // The terms of the sum that follows.
  size_t next_count = 0;
};

// With `stream`, stores may bypass the cache, and drain_streams() must follow.
void fan_out(void* const* targets, size_t count, const void* source, size_t bytes, bool stream);
bool sum(void* target, tw_dtype dtype, const tw_term* terms, size_t count, size_t elements,
         const SumHints& hints);
void drain_streams();

void quantize(void* target, tw_dtype packed, const void* source, tw_dtype dtype, size_t elements);

// "avx512", "avx2", "neon" or "scalar".
const char* instruction_set();

}  // namespace tilewire::cpu
