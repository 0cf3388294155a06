// Calling the driver: its errors as Failures, and a context for the length of a call.
#pragma once

#include <cuda.h>
#include <fmt/core.h>

#include <string_view>

#include "base/error.hpp"

namespace tilewire::cuda {

[[noreturn, gnu::cold]] inline void fail_call(CUresult result, std::string_view action) {
  const char* name = "an unknown error";
  const char* text = "no description";
  if (cuGetErrorName(result, &name) != CUDA_SUCCESS) name = "an unknown error";
  if (cuGetErrorString(result, &text) != CUDA_SUCCESS) text = "no description";
  // The driver numbers the faults of kernels from 700 to 719.
  const bool fault = result >= CUDA_ERROR_ILLEGAL_ADDRESS && result <= CUDA_ERROR_LAUNCH_FAILED;
  tw_status status = fault ? TW_DEVICE_FAULT : TW_SYSTEM_ERROR;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) status = TW_OUT_OF_MEMORY;
  throw Failure(status, fmt::format("cannot {}: {} ({})", action, text, name));
}

inline void check(CUresult result, std::string_view action) {
  if (result != CUDA_SUCCESS) fail_call(result, action);
}

// The caller's thread keeps the context that it had.
class InContext {
 public:
  // A failure here fails the call that follows too.
  explicit InContext(CUcontext context) noexcept {
    CUcontext current = nullptr;
    cuCtxGetCurrent(&current);
    pushed_ = current != context && cuCtxPushCurrent(context) == CUDA_SUCCESS;
  }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() {
    if (pushed_) cuCtxPopCurrent(nullptr);
  }

 private:
  bool pushed_ = false;
};

// Without this, a wait or an allocation would spoil a capture of some other stream.
class BesideCaptures {
 public:
  explicit BesideCaptures(CUcontext context) noexcept : context_(context) {
    cuThreadExchangeStreamCaptureMode(&mode_);
  }
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;
  ~BesideCaptures() { cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  InContext context_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace tilewire::cuda
