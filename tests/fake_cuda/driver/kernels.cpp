// Modules and launches. The kernels are the module's own, on the warps of warps/grid.hpp.
#include <array>
#include <bit>
#include <string_view>
#include <tuple>
#include <utility>

#include "devices/cuda/call.hpp"
#include "fake_cuda/driver/state.hpp"
#include "fake_cuda/warps/grid.hpp"
#include "tilewire/cuda/frame.hpp"
#include "tilewire/kernels/combine.hpp"
#include "tilewire/kernels/dispatch.hpp"
#include "tilewire/kernels/gather.hpp"

namespace tilewire::fake {

extern "C" {
void tilewire_gather(cuda::Frame, kernels::GatherArgs, cuda::Call);
void tilewire_dispatch(cuda::Frame, kernels::DispatchArgs, cuda::Call);
void tilewire_combine(cuda::Frame, kernels::CombineArgs, cuda::Call);
void tilewire_restride(tw_matrix, tw_matrix);
void tilewire_signal(kernels::DirectLink, tw_window_view, uint32_t, uint32_t);
}

namespace {

constexpr unsigned kMostSharedBytes = 48 << 10;  // without asking for more

// A parameter, with each word that is a device address turned to where its contents are.
template <class T>
T parameter(const void* given) {
  if constexpr (std::is_class_v<T>) {
    auto value = kernels::read_unaligned<std::array<void*, sizeof(T) / sizeof(void*)>>(given);
    for (void*& word : value) word = contents(word);
    return std::bit_cast<T>(value);
  } else {
    return kernels::read_unaligned<T>(given);
  }
}

// Memory that must stay mapped while the kernel is pending.
std::vector<const void*> used_by(const cuda::Frame& frame, size_t near) {
  require(frame.scratch != nullptr || frame.scratch_bytes <= near, "the scratch does not fit");
  return {frame.control(), frame.record};
}
std::vector<const void*> used_by(const tw_matrix& target, size_t /*near*/) { return {target.data}; }
std::vector<const void*> used_by(const kernels::DirectLink& link, size_t /*near*/) {
  return {link.direct(0, 0)};
}

template <class First, class... Rest>
Task bind(void (*kernel)(First, Rest...), void** parameters, unsigned blocks, size_t near) {
  auto next = [unread = parameters] mutable { return *unread++; };
  const std::tuple values{parameter<First>(next()), parameter<Rest>(next())...};
  return {[=, &killed = context().faulted] {
            run_grid(blocks, cuda::kBlockThreads, [&] { std::apply(kernel, values); }, killed);
          },
          used_by(*static_cast<const First*>(parameters[0]), near)};
}

template <auto Kernel>
Task binder(void** parameters, unsigned blocks, size_t near) {
  return bind(Kernel, parameters, blocks, near);
}

using Binder = Task (*)(void** parameters, unsigned blocks, size_t near);

constexpr auto kEntries = std::to_array<std::pair<std::string_view, Binder>>({
    {"tilewire_gather", binder<tilewire_gather>},
    {"tilewire_dispatch", binder<tilewire_dispatch>},
    {"tilewire_combine", binder<tilewire_combine>},
    {"tilewire_restride", binder<tilewire_restride>},
    {"tilewire_signal", binder<tilewire_signal>},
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
    Task task = function->bind(parameters, blocks, shared_bytes);
    task.blocks = blocks;
    enqueue(stream, std::move(task));
    thread().last_launch = {blocks, stream};
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
