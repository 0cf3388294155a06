// The module's kernels: the shared ones on one host core, in what devices/cuda/module/kernels.cu
// and tilewire/cuda/run.cuh put round them.
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstring>
#include <string_view>
#include <utility>

#include "devices/cuda/call.hpp"
#include "fake_cuda/driver/state.hpp"
#include "tilewire/cuda/frame.hpp"
#include "tilewire/host/coherent.hpp"
#include "tilewire/kernels/combine.hpp"
#include "tilewire/kernels/dispatch.hpp"
#include "tilewire/kernels/gather.hpp"
#include "tilewire/kernels/window.hpp"

namespace tilewire::fake {
namespace {

namespace control = kernels::control;
using cuda::Cause;
using cuda::Halt;
using kernels::DirectLink;
using kernels::Outcome;

constexpr unsigned kMostSharedBytes = 48 << 10;  // without asking for more

// A parameter, with each word that is a device address turned to where its contents are.
template <class T>
T parameter(const void* given) {
  auto value = kernels::read_unaligned<std::array<void*, sizeof(T) / sizeof(void*)>>(given);
  for (void*& word : value) word = contents(word);
  return std::bit_cast<T>(value);
}

struct Lane : kernels::SerialOps, host::CoherentOps {};

// The Core, and its Watch.
class Block : public Lane {
 public:
  Block(const CUctx_st& context, const cuda::Frame& frame, const cuda::Call& call, size_t near)
      : frame(frame), call(call), context_(context), near_(near / sizeof(Line)) {}

  static uint32_t index() { return 0; }
  static uint32_t count() { return 1; }
  void* scratch() {
    return frame.scratch != nullptr ? frame.scratch : static_cast<void*>(near_.data());
  }
  static int64_t now_ns() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
  static void arrive() {}
  static bool all_arrived() { return true; }
  static void idle(int64_t /*waited_ns*/) { usleep(50); }
  static void busy() {}

  bool stopped() {
    for (uint32_t rank = 0; rank < frame.link.size(); ++rank) {
      // Acquire: pairs with the release in Health.
      const bool departed = __atomic_load_n(&frame.record->departed[rank], __ATOMIC_ACQUIRE) != 0;
      if (reason_ == 0 && departed && (rank == frame.link.rank() || absent(rank))) {
        reason_ = Halt{Cause::kDeparted, rank}.word();
      }
      if (const uint64_t state = acquire(word(rank, control::kState))) reason_ = state;
    }
    return reason_ != 0 || context_.faulted;
  }

  [[nodiscard]] uint32_t& halt() const { return frame.control()->halt; }

  // Whether the kernel came to its end.
  template <class Kernel, class Report>
  bool run(Kernel& kernel, const Report& report, const Outcome& outcome, uint64_t round = 0) {
    if (halt() != 0 || context_.faulted) return false;
    const kernels::Ending ending = kernels::run(*this, kernel, frame.timeout_ns);
    if (context_.faulted) return false;
    if (ending != kernels::Ending::kDone) {
      const uint32_t rank = frame.link.rank();
      if (ending == kernels::Ending::kTimedOut) reason_ = Halt{Cause::kTimedOut, rank}.word();
      release(word(rank, control::kState), reason_);  // Pairs with the acquire in stopped.
      for (uint32_t peer = 0; peer < frame.link.size(); ++peer) {
        frame.record->absent[peer] = absent(peer) ? 1 : 0;
      }
      tell_host(reason_);
      return false;
    }
    if (outcome == Outcome::kDisagreed || call.awaited) {
      std::memcpy(frame.record->report, &report, sizeof(report));
      frame.record->label = call.label;
      frame.record->round = round;
    }
    if (outcome == Outcome::kDisagreed) tell_host(Halt{Cause::kDisagreed, 0}.word());
    return true;
  }

  const cuda::Frame frame;
  const cuda::Call call;

 private:
  struct alignas(kernels::kLineBytes) Line {};

  [[nodiscard]] uint64_t* word(uint32_t rank, size_t offset) const {
    return frame.link.direct<uint64_t>(rank, offset);
  }

  [[nodiscard]] bool absent(uint32_t peer) const {
    const uint64_t sequence = acquire(word(frame.link.rank(), control::kSequence));
    return !reached(word(frame.link.rank(), control::notice(peer, sequence)), sequence);
  }

  void tell_host(uint32_t reason) const {
    // Release: pairs with the acquire in Gpu::halt.
    __atomic_store_n(&frame.record->halt, halt() = reason, __ATOMIC_RELEASE);
  }

  const CUctx_st& context_;
  std::vector<Line> near_;
  uint32_t reason_ = 0;
};

void lead(Block& block, kernels::GatherArgs args) {
  if (block.call.resumes && block.halt() == Halt{Cause::kDisagreed, 0}.word()) block.halt() = 0;
  Outcome outcome{};
  args.outcome = &outcome;
  kernels::Gather<DirectLink> kernel(block, block.frame.link, args, nullptr);
  block.run(kernel, outcome, outcome);
}

void lead(Block& block, kernels::DispatchArgs args) {
  kernels::DispatchReport report{};
  args.report = &report;
  args.relay = false;
  kernels::Dispatch<DirectLink> kernel(block, block.frame.link, args, block.frame.shared);
  const bool done = block.run(kernel, report, report.outcome) && report.outcome == Outcome::kDone;
  *block.call.round = done ? kernel.sequence() : 0;
  const uint32_t* positions = args.layer.first_position + block.frame.link.rank();
  if (!done) std::fill_n(args.counts, positions[1] - positions[0], 0);
}

void lead(Block& block, kernels::CombineArgs args) {
  kernels::CombineReport report{};
  args.report = &report;
  args.run_bytes = 0;
  const uint64_t round = *block.call.round;
  args.signature = round == 0 ? kernels::kRefusal : kernels::vary(args.signature, round);
  kernels::Combine<DirectLink> kernel(block, block.frame.link, args, block.frame.shared);
  block.run(kernel, report, report.outcome, round);
}

template <class Args>
Task collective(void** parameters, size_t near) {
  const auto& given = *static_cast<const cuda::Frame*>(parameters[0]);
  require(given.scratch != nullptr || given.scratch_bytes <= near, "the scratch does not fit");
  return {[&context = context(), frame = parameter<cuda::Frame>(&given), near,
           args = parameter<Args>(parameters[1]), call = parameter<cuda::Call>(parameters[2])] {
            Block block(context, frame, call, near);
            lead(block, args);
          },
          {given.control(), given.record}};
}

Task restride(void** parameters, size_t /*near*/) {
  const auto data = [&](int index) { return static_cast<tw_matrix*>(parameters[index])->data; };
  return {[to = parameter<tw_matrix>(parameters[0]), from = parameter<tw_matrix>(parameters[1])] {
            for (int64_t i = 0; i < from.rows * from.cols; ++i) {
              std::memcpy(kernels::element(to, i / from.cols, i % from.cols),
                          kernels::element(from, i / from.cols, i % from.cols),
                          tw_dtype_size(from.dtype));
            }
          },
          {data(0), data(1)}};
}

Task signal(void** parameters, size_t /*near*/) {
  const auto number = [&](int index) { return *static_cast<uint32_t*>(parameters[index]); };
  return {[link = parameter<DirectLink>(parameters[0]),
           view = parameter<tw_window_view>(parameters[1]), peer = number(2), which = number(3)] {
            Lane lane;
            kernels::Window(link, view).signal(lane, peer, which);
          },
          {static_cast<DirectLink*>(parameters[0])->direct(0, 0)}};
}

using Binder = Task (*)(void** parameters, size_t near);

constexpr auto kEntries = std::to_array<std::pair<std::string_view, Binder>>({
    {"tilewire_gather", collective<kernels::GatherArgs>},
    {"tilewire_dispatch", collective<kernels::DispatchArgs>},
    {"tilewire_combine", collective<kernels::CombineArgs>},
    {"tilewire_restride", restride},
    {"tilewire_signal", signal},
});

}  // namespace
}  // namespace tilewire::fake

using namespace tilewire::fake;

// NOLINTBEGIN(readability-identifier-naming): the names are NVIDIA's
struct CUfunc_st {
  CUmodule module = nullptr;
  Binder bind = nullptr;
};

struct CUmod_st {
  CUctx_st* context = nullptr;
  std::array<CUfunc_st, kEntries.size()> functions;
};
// NOLINTEND(readability-identifier-naming)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): NVIDIA's are in another style

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return serve(__func__, kOfContext | kUnsafe, [&] {
    constexpr uint32_t kFatbinMagic = 0xBA55ED50;
    require(*static_cast<const uint32_t*>(image) == kFatbinMagic, "the image is no fat binary");
    finish_context();  // As the real one may.
    (*module = make<CUmod_st>("module"))->context = &context();
    ++context().modules;
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return serve(__func__, kOfContext | kUnsafe | kTakesEffect, [&] {
    release(module);
    --module->context->modules;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return serve(__func__, kOfContext, [&] {
    size_t index = 0;
    while (index < kEntries.size() && kEntries[index].first != name) ++index;
    require(index < kEntries.size(), "the fake lacks this kernel", CUDA_ERROR_NOT_FOUND);
    *(*function = &live(module).functions[index]) = {module, kEntries[index].second};
  });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function,
                                                     int /*threads*/, size_t /*shared_bytes*/) {
  return serve(__func__, kOfContext, [&] {
    require_live(function->module);
    *blocks = machine().blocks_per_sm;
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  return serve(__func__, kOfContext, [&] {
    require(live(function->module).context == &context(), "the kernel is another context's",
            CUDA_ERROR_INVALID_HANDLE);
    require(blocks != 0 && threads == tilewire::cuda::kBlockThreads &&
                grid_y * grid_z * block_y * block_z == 1 && shared_bytes <= kMostSharedBytes &&
                extra == nullptr,
            "the kernel cannot run in this shape");
    Task task = function->bind(parameters, shared_bytes);
    task.blocks = blocks;
    enqueue(stream, std::move(task));
    thread().last_launch = {blocks, stream};
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
