// Runs a kernel of the caller's on a CUDA communicator: see docs/cuda.md.
#pragma once

#include <cuda_runtime.h>

#include "tilewire/cuda/run.cuh"
#include "tilewire/launch.hpp"

namespace tilewire::cuda {

template <class Kernel, class Args>
__global__ __launch_bounds__(kBlockThreads, 1) void entry(const __grid_constant__ Frame frame,
                                                          const __grid_constant__ Args args) {
  run_block(frame, [&](Core& core, Watch& watch) {
    Kernel kernel(core, frame.link, args, frame.shared);
    watch.run(core, kernel);
  });
}

// Collective, like tilewire::launch. The communicator's GPU must be the thread's current one.
template <template <class Link> class Kernel, class Args>
void launch(const Comm& comm, const Args& args, const LaunchOptions& options = {}) {
  cudaFunction_t function = nullptr;
  const cudaError_t found = cudaGetFuncBySymbol(
      &function, reinterpret_cast<const void*>(entry<Kernel<kernels::DirectLink>, Args>));
  if (found != cudaSuccess) {
    throw_if_failed(
        tw_reject(comm.handle(), "launch", TW_INVALID_ARGUMENT, cudaGetErrorString(found)));
  }
  tw_kernel kernel = options.describe(&args);
  kernel.gpu_function = function;
  kernel.gpu_version = Frame::kVersion;
  throw_if_failed(tw_launch(comm.handle(), &kernel));
}

}  // namespace tilewire::cuda
