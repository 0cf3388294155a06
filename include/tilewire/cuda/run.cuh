// Runs a kernel on a block, and ends it, without a trap, when a wait cannot succeed.
#pragma once

#include "tilewire/cuda/core.cuh"
#include "tilewire/cuda/frame.hpp"
#include "tilewire/cuda/worker.cuh"
#include "tilewire/kernels/control.hpp"

namespace tilewire::cuda {

// A block's Core, with what kernels::Watchdog asks of it.
class Watch {
 public:
  __device__ explicit Watch(const Frame& frame) : frame_(frame) {}

  // Whether an earlier kernel has stopped. Relaxed: its end orders it.
  [[nodiscard]] __device__ uint32_t halted() const {
    return device_word(&frame_.control()->halt).load(::cuda::memory_order_relaxed);
  }

  template <class Kernel>
  __device__ bool run(Core& core, Kernel& kernel) {
    kernels::Watchdog watchdog(frame_.timeout_ns);
    while (!watchdog.ends(*this, kernel.step(core))) {
    }
    if (watchdog.ending() == kernels::Ending::kDone) return true;
    core.drain();
    const bool late = watchdog.ending() == kernels::Ending::kTimedOut;
    give_up(frame_, late ? Halt{Cause::kTimedOut, frame_.link.rank()}.word() : reason_);
    return false;
  }

  // Makes later kernels end at once, and tells the host. By one lane, which has filled the record.
  __device__ void disagree() const {
    const uint32_t halt = Halt{Cause::kDisagreed, 0}.word();
    if (atomicCAS(&frame_.control()->halt, 0, halt) == 0) tell_host(frame_, halt);
  }

  __device__ static int64_t now_ns() { return Core::now_ns(); }
  __device__ bool stopped() {
    if (!look_) return false;
    reason_ = look(frame_);
    return reason_ != 0;
  }
  __device__ void idle(int64_t waited_ns) {
    const auto period = static_cast<uint32_t>(waited_ns >> kLookShift);
    look_ = period != period_;
    period_ = period;
  }
  __device__ void busy() { idle(0); }

 private:
  // Every 66 microseconds of a wait: the host's memory is too far for every poll.
  static constexpr int kLookShift = 16;

  __device__ static bool absent(const kernels::DirectLink& link, uint32_t peer) {
    namespace control = kernels::control;
    // These pair with Exchange::post, of this rank and of the peer.
    const uint64_t sequence = Lane::acquire(link.direct<uint64_t>(link.rank(), control::kSequence));
    return !Lane::reached(link.direct<uint64_t>(link.rank(), control::notice(peer, sequence)),
                          sequence);
  }

  // A Halt's word, if there is a reason to stop. Only the leader looks beyond the rank.
  __device__ static uint32_t look(const Frame& frame) {
    const kernels::DirectLink& link = frame.link;
    // Relaxed: nothing else is read.
    uint32_t reason = device_word(&frame.control()->halt).load(::cuda::memory_order_relaxed);
    // Every block asks its own host, since the leader may have ended. Relaxed: as above.
    const uint8_t* aborted = &frame.record->departed[link.rank()];
    if (reason == 0 && system_word(aborted).load(::cuda::memory_order_relaxed) != 0) {
      reason = Halt{Cause::kDeparted, link.rank()}.word();
    }
#pragma unroll 1
    for (uint32_t rank = lane_index(); Core::index() == 0 && rank < link.size(); rank += kLanes) {
      // Acquire: pairs with the release in Health, which follows a closing rank's last kernel.
      const bool departed =
          system_word(&frame.record->departed[rank]).load(::cuda::memory_order_acquire) != 0;
      if (reason == 0 && departed && absent(link, rank)) {
        reason = Halt{Cause::kDeparted, rank}.word();
      }
      // Pairs with the release in give_up. A peer that gave up knows better why.
      const uint64_t state = Lane::acquire(link.direct<uint64_t>(rank, kernels::control::kState));
      if (state != 0) reason = static_cast<uint32_t>(state);
    }
    return __reduce_max_sync(kAllLanes, reason);
  }

  __device__ static void give_up(const Frame& frame, uint32_t reason) {
    if (lane_index() != 0) return;
    const kernels::DirectLink& link = frame.link;
    const uint32_t earlier = atomicCAS(&frame.control()->halt, 0, reason);
    // Pairs with the acquires in look and kernels::held_still. The fence keeps it ahead of
    // whatever the stream does to this rank's memory next.
    Lane::release(link.direct<uint64_t>(link.rank(), kernels::control::kState),
                  earlier == 0 ? reason : earlier);
    __threadfence_system();
    if (earlier != 0) return;
#pragma unroll 1
    for (uint32_t rank = 0; rank < link.size(); ++rank) {
      frame.record->absent[rank] = absent(link, rank) ? 1 : 0;
    }
    tell_host(frame, reason);
  }

  __device__ static void tell_host(const Frame& frame, uint32_t halt) {
    // Release: pairs with the acquire in the host's Gpu::halt.
    system_word(&frame.record->halt).store(halt, ::cuda::memory_order_release);
  }

  const Frame& frame_;
  uint32_t reason_ = 0;
  uint32_t period_ = 0;
  bool look_ = false;
};

extern __shared__ __align__(kernels::kLineBytes) char near_scratch[];

// The whole of a __global__ function with kBlockThreads threads. Its first warp runs
// `lead(core, watch)`, and the others the orders, which are of `Kinds`.
template <uint32_t Kinds = Order::kEveryKind, class Lead>
__device__ void run_block(const Frame& frame, Lead lead) {
  __shared__ Orders orders;
  orders.clear();
  const uint32_t warp = __shfl_sync(kAllLanes, threadIdx.x / kLanes, 0);
  if (warp != 0) {
    Worker<Kinds>(warp - 1).serve(orders);
    return;
  }
  Core core(
      frame, orders,
      frame.scratch == nullptr ? near_scratch : frame.scratch + (blockIdx.x * frame.scratch_bytes));
  Watch watch(frame);
  lead(core, watch);
}

}  // namespace tilewire::cuda
