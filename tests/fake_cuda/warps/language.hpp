// What nvcc builds in, as far as the kernels use it, for a host compiler and grid.hpp.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <cstdlib>

#include "fake_cuda/warps/grid.hpp"

// NOLINTBEGIN: the names are NVIDIA's
#undef __global__
#undef __grid_constant__
#undef __shared__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ thread_local

#define threadIdx (::tilewire::fake::position().thread)
#define blockIdx (::tilewire::fake::position().block)
#define gridDim (::tilewire::fake::position().grid)

using std::max;
using std::min;

namespace tilewire::cuda {
alignas(64) thread_local char near_scratch[48 << 10];
}

inline void __syncthreads() { tilewire::fake::meet_block(); }
inline void __syncwarp(int line = __builtin_LINE()) { tilewire::fake::meet_warp(0, line); }

// Each takes the mask of all lanes.

template <class T>
T __shfl_sync(uint32_t, T value, int lane, int line = __builtin_LINE()) {
  return static_cast<T>(tilewire::fake::meet_warp(value, line)[lane]);
}

inline uint32_t lanes_with(uint64_t wanted, uint64_t value, int line) {
  const auto& values = tilewire::fake::meet_warp(value, line);
  uint32_t lanes = 0;
  for (uint32_t lane = 0; lane < values.size(); ++lane) lanes |= (values[lane] == wanted) << lane;
  return lanes;
}
inline uint32_t __match_any_sync(uint32_t, uint32_t value, int line = __builtin_LINE()) {
  return lanes_with(value, value, line);
}
inline uint32_t __ballot_sync(uint32_t, bool holds, int line = __builtin_LINE()) {
  return lanes_with(1, holds, line);
}
inline int __any_sync(uint32_t, bool holds, int line = __builtin_LINE()) {
  return lanes_with(1, holds, line) != 0;
}
inline int __all_sync(uint32_t, bool holds, int line = __builtin_LINE()) {
  return lanes_with(0, holds, line) == 0;
}
inline uint32_t __reduce_max_sync(uint32_t, uint32_t value, int line = __builtin_LINE()) {
  return std::ranges::max(tilewire::fake::meet_warp(value, line));
}

inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline void __nanosleep(unsigned) {}
inline void __threadfence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }

inline unsigned __isGlobal(const void* address) {
  using tilewire::cuda::near_scratch;
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(near_scratch) >=
         sizeof(near_scratch);
}

// A GPU faults on these if they are misaligned, or not global.
template <class T>
T& global(T* address) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(T) != 0 || !__isGlobal(address)) std::abort();
  return *address;
}
template <class T>
T __ldcg(const T* source) {
  return global(source);
}
template <class T>
void __stcg(T* target, T value) {
  global(target) = value;
}

inline void atomicAdd(uint32_t* word, uint32_t value) { std::atomic_ref(*word) += value; }
inline void atomicOr(uint32_t* word, uint32_t value) { std::atomic_ref(*word) |= value; }
// Only ever on a block's own memory.
inline void atomicMin(uint32_t* word, uint32_t value) { *word = min(*word, value); }
inline uint32_t atomicCAS(uint32_t* word, uint32_t expected, uint32_t value) {
  std::atomic_ref(*word).compare_exchange_strong(expected, value);
  return expected;
}
// NOLINTEND
