// What the parts of the fake driver share. One lock guards all of it.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "fake_cuda/driver/control.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): the name is NVIDIA's
struct CUctx_st {
  int gpu = 0;
  int retained = 0;
  int modules = 0;
  unsigned running_blocks = 0;
  std::atomic<bool> faulted{false};  // Kernels read it without the lock.
};

namespace tilewire::fake {

// What a function asks of its caller, and how it fails.
enum Traits : unsigned {
  kOfThread = 0,
  kListed = 1,  // in Thread::calls
  kOfDriver = kListed | 2,
  kOfContext = kOfDriver | 4,
  kUnsafe = 8,  // The thread's capture mode may forbid it.
  // A wait or a release does its job even when it reports an error: no caller could do it instead.
  kTakesEffect = 16,
};

struct Refusal : std::exception {
  explicit Refusal(CUresult code) : result(code) {}

  CUresult result;
};

// Holds the lock for the length of a call.
class Visit {
 public:
  Visit(const char* function, unsigned traits);

  [[nodiscard]] CUresult result() const { return result_; }

 private:
  std::shared_ptr<void> lock_;
  CUresult result_ = CUDA_SUCCESS;
};

template <class Body>
CUresult serve(const char* function, unsigned traits, const Body& body) {
  try {
    const Visit visit(function, traits);
    body();
    return visit.result();
  } catch (const Refusal& refusal) {
    return refusal.result;
  }
}

std::shared_ptr<void> lock();
// Lets go of the lock until `ready`, which is asked after each wake().
void wait_until(const std::function<bool()>& ready);
void wake();

void object(const std::string& misuse);
// Otherwise objects, and ends the call.
void require(bool holds, const char* misuse, CUresult result = CUDA_ERROR_INVALID_VALUE);

// Handles are never reused, so a stale one is always noticed.
void enrol(const std::shared_ptr<void>& handle, const char* kind);
void require_live(const void* handle);
void release(const void* handle);

template <class T>
T* make(const char* kind) {
  const auto handle = std::make_shared<T>();
  enrol(handle, kind);
  return handle.get();
}

template <class T>
T& live(T* handle) {
  require_live(handle);
  return *handle;
}

CUctx_st& context();
void require_gpu(int gpu);

// The thread's state that both contexts.cpp and streams.cpp need.
struct Manner {
  bool in_callback = false;
  bool polling = false;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
};

Manner& manner();

// In streams.cpp:

struct Task {
  std::function<void()> run;        // without the lock
  std::vector<const void*> uses{};  // memory that must outlast it
  unsigned blocks = 0;
};

void enqueue(CUstream stream, Task task);
void finish_context();
void require_unused(uintptr_t begin, size_t bytes);
void require_safe_beside_captures();

}  // namespace tilewire::fake
