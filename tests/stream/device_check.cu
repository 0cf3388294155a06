// Shows that a device's compiler accepts the streaming kernels. It is never run.
#include "tilewire/kernels/link.hpp"
#include "tilewire/kernels/quantize.hpp"
#include "tilewire/kernels/stream_combine.hpp"
#include "tilewire/kernels/stream_dispatch.hpp"

namespace tilewire::kernels {

// With no definitions, nothing that the kernels ask of it can be optimised away.
struct DeclaredCore : SerialOps {
  using QueueFormat = Ascend950QueueFormat;

  __device__ uint32_t index() const;
  __device__ uint32_t count() const;
  __device__ void* scratch() const;
  template <class T>
  __device__ T load(const T* source, Place /*place*/ = {}) {
    return *source;
  }
  template <class T>
  __device__ void store(T* target, T value, Place /*place*/ = {}) {
    *target = value;
  }
  __device__ void write_back(const void* data, size_t bytes, Place place = {});
  __device__ void invalidate(const void* data, size_t bytes, Place place = {});
  __device__ uint64_t acquire(const uint64_t* word, Place place = {});
  __device__ bool reached(const uint64_t* word, uint64_t value, Place place = {});
  __device__ void release(uint64_t* word, uint64_t value, Place place = {});
  __device__ void fault(const char* what, uint64_t value, Place place);
  __device__ void finish_loads();
  __device__ void arrive();
  __device__ bool all_arrived();
  __device__ void doorbell(void* doorbell, uint32_t value, Place place = {});
  __device__ bool assist(void* doorbell);
};

template <template <class> class Kernel>
__device__ void play(const DirectLink& link, const typename Kernel<DirectLink>::Args& args) {
  DeclaredCore core;
  Kernel<DirectLink> kernel(core, link, args, nullptr);
  while (kernel.step(core) != Step::kDone) {
  }
}

__global__ void check(DirectLink link, QuantizeArgs rows, StreamDispatchArgs there,
                      StreamCombineArgs back) {
  play<Quantize>(link, rows);
  play<StreamDispatch>(link, there);
  play<StreamCombine>(link, back);
}

}  // namespace tilewire::kernels
