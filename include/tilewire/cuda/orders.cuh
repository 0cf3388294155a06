// The queue in shared memory by which a block's first warp hands bulk operations to the others.
// Every worker sees every order, in turn, and does its part of it.
#pragma once

#include <cuda/ptx>

#include "tilewire/cuda/frame.hpp"
#include "tilewire/kernels/lanes.hpp"
#include "tilewire/kernels/routes.hpp"

namespace tilewire::cuda {

inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

__device__ inline uint32_t lane_index() { return threadIdx.x % kLanes; }

// A longer list stays in the kernel's memory, and the kernel waits for the order's end.
inline constexpr uint32_t kListedRows = 16;

struct FanOut {
  const void* source;
  size_t bytes;
  void* const* targets;
  uint32_t count;
  bool vectors;  // All rows are aligned, and in global memory.
  void* listed[kListedRows];
};

struct Sum {
  kernels::PartialSum target;  // Only a partial sum has more than `narrow`.
  size_t elements;
  const tw_term* terms;
  uint32_t count;
  tw_dtype dtype;
  bool vectors;  // Also, all are of one type.
  tw_term listed[kListedRows];
};

struct AddRows {
  uint32_t* target;
  kernels::CountRows counts;
  uint32_t length;
};

struct Tally {
  tw_matrix ids;
  kernels::Range tokens;
  kernels::Layer layer;
  kernels::Route* routes;
  uint32_t* counts;
};

struct Widen {
  tw_matrix source;
  kernels::Range tokens;
  float* target;
};

struct Order {
  enum Kind : uint32_t { kEnd = 0, kFanOut = 1, kSum = 2, kAddRows = 4, kTally = 8, kWiden = 16 };
  static constexpr uint32_t kEveryKind = UINT32_MAX;

  Kind kind;
  uint32_t result;  // out: whether a sum overflowed, or a tally's first bad route
  union {
    FanOut fan_out;
    Sum sum;
    AddRows add_rows;
    Tally tally;
    Widen widen;
  };
};

// Whole warps call these, with the number of an order: 0, 1 and on.
class Orders {
 public:
  static constexpr uint32_t kDepth = 16;

  // By the whole block.
  __device__ void clear() {
    if (threadIdx.x < kDepth) {
      ::cuda::ptx::mbarrier_init(&given_[threadIdx.x], 1);
      ::cuda::ptx::mbarrier_init(&done_[threadIdx.x], uint32_t{kWorkers});
    }
    __syncthreads();
  }

  __device__ Order& draft(uint32_t number) {
    if (number >= kDepth) await(number - kDepth);
    return orders_[number % kDepth];
  }
  // Releases what the warp has written and seen. Pairs with the wait in take.
  __device__ void give(uint32_t number) { arrive(given_, number); }
  // This order and all before it are then done.
  __device__ void await(uint32_t number) { wait(done_, number); }

  __device__ Order& take(uint32_t number) {
    wait(given_, number);
    return orders_[number % kDepth];
  }
  // Releases the worker's loads and stores. Pairs with the wait in await.
  __device__ void finish(uint32_t number) { arrive(done_, number); }

 private:
  __device__ static void arrive(uint64_t* barriers, uint32_t number) {
    __syncwarp();
    if (lane_index() == 0) ::cuda::ptx::mbarrier_arrive(&barriers[number % kDepth]);
  }

  __device__ static void wait(uint64_t* barriers, uint32_t number) {
    uint64_t* barrier = &barriers[number % kDepth];
    const uint32_t parity = (number / kDepth) & 1;
#if __CUDA_ARCH__ >= 900
    while (!::cuda::ptx::mbarrier_try_wait_parity(barrier, parity)) {
    }
#else
    while (!::cuda::ptx::mbarrier_test_wait_parity(barrier, parity)) __nanosleep(20);
#endif
    __syncwarp();
  }

  uint64_t given_[kDepth];
  uint64_t done_[kDepth];
  Order orders_[kDepth];
};

}  // namespace tilewire::cuda
