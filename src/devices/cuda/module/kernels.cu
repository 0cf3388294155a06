// The shared kernels on a GPU, and what a host that does not wait needs round them.
#include "devices/cuda/call.hpp"
#include "tilewire/cuda/run.cuh"
#include "tilewire/kernels/combine.hpp"
#include "tilewire/kernels/dispatch.hpp"
#include "tilewire/kernels/gather.hpp"
#include "tilewire/kernels/window.hpp"

namespace tilewire::cuda {
namespace {

using kernels::DirectLink;
using kernels::Outcome;

// Passes a finished kernel's report on, if the host needs it. By the leader's first lane.
template <class Report>
__device__ void conclude(const Frame& frame, const Call& call, const Watch& watch,
                         const Report& report, Outcome outcome, uint64_t round) {
  static_assert(sizeof(Report) <= sizeof(Record::report));
  const bool disagreed = outcome == Outcome::kDisagreed;
  if (!disagreed && !call.awaited) return;
  *reinterpret_cast<Report*>(frame.record->report) = report;
  frame.record->label = call.label;
  frame.record->round = round;
  if (disagreed) watch.disagree();
}

// Arguments that stay in shared memory are read when they are needed. As parameters, all that
// follows from them would be worked out before the first step, and fill the registers.
template <class Args>
__device__ Args& shelve(const Args& args) {
  __shared__ Args shelf;
  Core::store(&shelf, args);
  return shelf;
}

__device__ bool concludes() { return blockIdx.x == 0 && threadIdx.x == 0; }

}  // namespace

#define TW_ENTRY extern "C" __global__ __launch_bounds__(kBlockThreads, 1) void

// On one block.
TW_ENTRY tilewire_gather(const __grid_constant__ Frame frame, kernels::GatherArgs args,
                         const Call call) {
  run_block<Order::kFanOut>(frame, [&](Core& core, Watch& watch) {
    if (call.resumes) {
      Core::by_one_lane(
          [&] { atomicCAS(&frame.control()->halt, Halt{Cause::kDisagreed, 0}.word(), 0); });
    }
    if (Core::by_one_lane([&] { return watch.halted(); }) != 0) return;
    __shared__ Outcome outcome;
    args.outcome = &outcome;
    kernels::Gather<DirectLink> kernel(core, frame.link, args, nullptr);
    if (watch.run(core, kernel) && concludes()) conclude(frame, call, watch, outcome, outcome, 0);
  });
}

TW_ENTRY tilewire_dispatch(const __grid_constant__ Frame frame, kernels::DispatchArgs args,
                           const Call call) {
  constexpr uint32_t kKinds = Order::kFanOut | Order::kAddRows | Order::kTally | Order::kWiden;
  run_block<kKinds>(frame, [&](Core& core, Watch& watch) {
    __shared__ kernels::DispatchReport report;
    args.report = &report;
    args.relay = false;
    const uint32_t halted = watch.halted();
    kernels::Dispatch<DirectLink> kernel(core, frame.link, shelve(args), frame.shared);
    const bool finished = __all_sync(kAllLanes, halted == 0) && watch.run(core, kernel);
    if (!concludes()) return;
    if (finished) conclude(frame, call, watch, report, report.outcome, 0);
    if (finished && report.outcome == Outcome::kDone) {
      *call.round = kernel.sequence();
      return;
    }
    // The caller's next kernels are enqueued already, and must find nothing to do.
    *call.round = 0;
    const uint32_t* positions = args.layer.first_position + frame.link.rank();
#pragma unroll 1
    for (uint32_t i = 0; i < positions[1] - positions[0]; ++i) args.counts[i] = 0;
  });
}

TW_ENTRY tilewire_combine(const __grid_constant__ Frame frame, kernels::CombineArgs args,
                          const Call call) {
  run_block<Order::kFanOut | Order::kSum | Order::kWiden>(frame, [&](Core& core, Watch& watch) {
    __shared__ kernels::CombineReport report;
    args.report = &report;
    args.run_bytes = 0;
    const uint32_t halted = watch.halted();
    const uint64_t round = *call.round;
    kernels::CombineArgs& shelved = shelve(args);
    kernels::Combine<DirectLink> kernel(core, frame.link, shelved, frame.shared);
    // Only now, so that the loads above travel together with the constructor's.
    Core::store(&shelved.signature,
                round == 0 ? kernels::kRefusal : kernels::vary(args.signature, round));
    const bool finished = __all_sync(kAllLanes, halted == 0) && watch.run(core, kernel);
    if (finished && concludes()) conclude(frame, call, watch, report, report.outcome, round);
  });
}

// Copies a matrix into one of another layout.
TW_ENTRY tilewire_restride(const tw_matrix target, const tw_matrix source) {
  const size_t bytes = tw_dtype_size(source.dtype);
  for (int64_t row = blockIdx.x; row < source.rows; row += gridDim.x) {
    for (int64_t col = threadIdx.x; col < source.cols; col += kBlockThreads) {
      memcpy(kernels::element(target, row, col), kernels::element(source, row, col), bytes);
    }
  }
}

TW_ENTRY tilewire_signal(const DirectLink link, const tw_window_view view, uint32_t peer,
                         uint32_t signal) {
  Lane lane;
  if (threadIdx.x == 0) kernels::Window(link, view).signal(lane, peer, signal);
}

}  // namespace tilewire::cuda
