// What tests can set and see of the fake libcuda.so.1, beside the calls of <cuda.h>.
//
// Work on its streams runs later, on other threads. The host cannot touch its device memory. Where
// NVIDIA documents a call as invalid or undefined, it records an objection.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <string>
#include <vector>

namespace tilewire::fake {

// To be set before the first call. All its GPUs are alike.
struct Machine {
  int gpus = 4;
  int driver_version = CUDA_VERSION;
  int capability = 9;
  int sms = 12;
  size_t memory_bytes = size_t{256} << 20;
  bool descriptors = true;  // Whether memory can be exported.
  int island = 4;           // GPUs have peer access within each run of this many.
};

Machine& machine();

struct Sabotage {
  std::string function;  // without a suffix such as _v2
  int nth = 0;           // from 1
  // CUDA_ERROR_ILLEGAL_ADDRESS also ends the context's kernels, and fails all its later calls.
  CUresult result = CUDA_ERROR_UNKNOWN;
};

struct Launch {
  unsigned blocks = 0;
  CUstream stream = nullptr;
};

// The calling thread's.
struct Thread {
  bool watched = true;  // False while the test makes calls of its own, which the rest ignores.
  Sabotage sabotage;
  // Without those that touch only the thread's own state, and with a run of polls as one.
  std::vector<std::string> calls;
  Launch last_launch;
};

Thread& thread();

// Where the host can see device memory. Other addresses stay as they are.
void* contents(const void* address);

// Waits for all streams, and for the destructors of user objects.
void settle();

// Makes contexts that have had a fault work again, as a new process's would.
void revive();

// One a line. Asking clears them.
std::string take_objections();

// A line for each resource that is live. A GPU may keep one module, and a context for it.
std::string leaks();

}  // namespace tilewire::fake
