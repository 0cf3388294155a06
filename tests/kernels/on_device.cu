// Instantiates every kernel as CUDA device code, over the least Core that will do: a block of one
// thread. It is compiled, never run.
#include <cuda/atomic>

#include "tilewire/kernels/combine.hpp"
#include "tilewire/kernels/copy.hpp"
#include "tilewire/kernels/dispatch.hpp"
#include "tilewire/kernels/gather.hpp"
#include "tilewire/kernels/link.hpp"
#include "tilewire/kernels/poller.hpp"
#include "tilewire/kernels/serial_ops.hpp"
#include "tilewire/kernels/window.hpp"

namespace tilewire::kernels {

class BlockCore : public SerialOps {
 public:
  __device__ BlockCore(char* scratch, uint64_t* arrivals, const uint64_t* stop)
      : scratch_(scratch), arrivals_(arrivals), stop_(stop) {}

  __device__ uint32_t index() const { return blockIdx.x; }
  __device__ uint32_t count() const { return gridDim.x; }
  __device__ int64_t now_ns() const { return clock64(); }
  __device__ void* scratch() const { return scratch_; }

  template <class T>
  __device__ T load(const T* source, Place = {}) const {
    return *source;
  }
  template <class T>
  __device__ void store(T* target, T value, Place = {}) const {
    *target = value;
  }
  // Kernels name the partner of each of these four where they use it.
  __device__ uint64_t acquire(const uint64_t* word, Place = {}) const {
    return Word(*const_cast<uint64_t*>(word)).load(cuda::memory_order_acquire);
  }
  __device__ bool reached(const uint64_t* word, uint64_t value, Place = {}) const {
    return acquire(word) >= value;
  }
  __device__ void release(uint64_t* word, uint64_t value, Place = {}) const {
    Word(*word).store(value, cuda::memory_order_release);
  }
  __device__ void finish_loads() const { __threadfence_system(); }
  __device__ void write_back(const void*, size_t, Place = {}) const {}
  __device__ void invalidate(const void*, size_t, Place = {}) const {}

  // The release pairs with the acquire in all_arrived.
  __device__ void arrive() { release(arrivals_ + index(), ++barriers_); }
  __device__ bool all_arrived() const {
    for (uint32_t core = 0; core < count(); ++core) {
      if (acquire(arrivals_ + core) != barriers_) return false;
    }
    return true;
  }

  __device__ bool stopped() const { return acquire(stop_) != 0; }
  __device__ void idle(int64_t) const { __nanosleep(100); }
  __device__ void busy() const {}

 private:
  using Word = cuda::atomic_ref<uint64_t, cuda::thread_scope_system>;

  char* scratch_;
  uint64_t* arrivals_;
  const uint64_t* stop_;
  uint64_t barriers_ = 0;
};

template <class Kernel>
__global__ void launch(DirectLink link, typename Kernel::Args args, char* shared, char* scratch,
                       uint64_t* words, int64_t timeout_ns, Ending* ending) {
  const typename Kernel::Layout layout(args, link.size());
  BlockCore core(scratch + (blockIdx.x * layout.scratch_bytes), words + 1, words);
  Kernel kernel(core, link, args, shared);
  ending[blockIdx.x] = run(core, kernel, timeout_ns);
}

__global__ void put_signal_and_wait(DirectLink link, tw_window_view view, uint64_t* words,
                                    Ending* ending) {
  BlockCore core(nullptr, words + 1, words);
  const Window window(link, view);
  window.put(core, 1, 0, words, sizeof(*words));
  window.signal(core, 1, 0);
  AwaitSignals wait(window, {1, 2}, 0, 1);
  *ending = run(core, wait, 1'000'000);
}

template <class Format>
struct EngineCore : BlockCore {
  using CopyFormat = Format;
  using BlockCore::BlockCore;

  __device__ void doorbell(void* doorbell, uint32_t value, Place = {}) const {
    *static_cast<volatile uint32_t*>(doorbell) = value;
  }
  __device__ bool assist(void*) const { return false; }
};

template <class Format>
__global__ void start_copy(tw_copy_view view, Copy copy, uint64_t* words, bool* ended) {
  EngineCore<Format> core(nullptr, words + 1, words);
  CopyEvent event;
  *ended = CopyChannel(view, core.index()).submit(core, copy, event) && event.done(core);
}
template __global__ void start_copy<CpuFormat>(tw_copy_view, Copy, uint64_t*, bool*);
template __global__ void start_copy<Ascend950Format>(tw_copy_view, Copy, uint64_t*, bool*);

struct Tally {
  __device__ bool abandons(const Condition&) const { return false; }
  __device__ void ended(const Condition&, Verdict, uint64_t) { ++count; }
  uint32_t count = 0;
};

using PollerCore = EngineCore<CpuFormat>;
__global__ void defer_and_poll(ConditionList* list, Condition condition, uint64_t* words,
                               Poller<PollerCore>::Waiting* table, Tally* tally) {
  PollerCore core(nullptr, words + 1, words);
  if (!ConditionWriter(list, 0).post(core, condition)) return;
  const Kind<PollerCore> kinds[] = {{poll_counter<PollerCore>, nullptr, nullptr},
                                    {poll_copy<PollerCore>, nullptr, nullptr}};
  Poller<PollerCore> poller(kinds);
  poller.use(table, 1);
  ConditionReader reader(list, 0);
  poller.collect(core, reader, core.now_ns(), *tally);
  poller.poll_newest(core, 1, core.now_ns(), *tally);
  poller.poll(core, 1, core.now_ns(), *tally);
}

void* const kInstances[] = {reinterpret_cast<void*>(launch<Gather<DirectLink>>),
                            reinterpret_cast<void*>(launch<Dispatch<DirectLink>>),
                            reinterpret_cast<void*>(launch<Combine<DirectLink>>)};
void* instance(int index) { return kInstances[index]; }

}  // namespace tilewire::kernels
