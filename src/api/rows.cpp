// The row operations under dispatch and combine.
#include "devices/cpu/rows.hpp"

#include "base/float_mode.hpp"
#include "tilewire.h"
#include "tilewire/kernels/packed.hpp"

using namespace tilewire;

void tw_rows_copy(void* const* targets, size_t count, const void* source, size_t bytes,
                  size_t batch_bytes) {
  cpu::fan_out(targets, count, source, bytes, cpu::outgrows_cache(batch_bytes));
}

int tw_rows_sum(void* target, tw_dtype dtype, const tw_term* terms, size_t count, size_t elements,
                size_t batch_bytes, const tw_term* next, size_t next_count) {
  const IeeeMode mode;
  const bool stream = cpu::outgrows_cache(batch_bytes);
  return cpu::sum(target, dtype, terms, count, elements, {stream, next, next_count}) ? 1 : 0;
}

size_t tw_rows_quantize(void* target, tw_dtype packed, const void* source, tw_dtype dtype,
                        size_t elements) {
  if (target != nullptr) {
    const IeeeMode mode;
    cpu::quantize(target, packed, source, dtype, elements);
  }
  return kernels::packed_bytes(packed, elements);
}

void tw_rows_drain() { cpu::drain_streams(); }
