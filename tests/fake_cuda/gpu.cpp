#include "fake_cuda/gpu.hpp"

#include <gtest/gtest.h>

#include <stdexcept>
#include <utility>

namespace tilewire::test {
namespace {

void expect_thread_as_it_began() {
  fake::thread().watched = false;
  CUcontext context = nullptr;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  must(cuCtxGetCurrent(&context));
  must(cuThreadExchangeStreamCaptureMode(&mode));
  EXPECT_EQ(context, nullptr);
  EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

size_t open_descriptors() { return list_directory("/proc/self/fd").size(); }

}  // namespace

void must(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  throw std::runtime_error("a call of the test's gave CUDA error " + std::to_string(result));
}

OwnCalls::OwnCalls(int gpu) : gpu_(gpu), watched_(std::exchange(fake::thread().watched, false)) {
  CUcontext context = nullptr;
  must(cuInit(0));
  must(cuDevicePrimaryCtxRetain(&context, gpu));
  must(cuCtxPushCurrent(context));
}

OwnCalls::~OwnCalls() {
  cuCtxPopCurrent(nullptr);
  cuDevicePrimaryCtxRelease(gpu_);
  fake::thread().watched = watched_;
}

Gpu::Gpu(Rank& member, const Rig& rig)
    : rank(member.rank),
      size(member.size),
      index(rig.gpus[rank]),
      member_(member),
      device_("cuda:" + std::to_string(index)),
      timeout_(rig.timeout) {}

// NOLINTNEXTLINE(bugprone-exception-escape): ending the job fails the test, as it should
Gpu::~Gpu() {
  for (std::atomic<bool>& flag : flags_) flag = true;
  comm.reset();
  fake::settle();
  for (const auto& release : releases_) {
    const OwnCalls own(index);
    release();
  }
}

tw_init_options Gpu::options(int which) const {
  auto options = sized<tw_init_options>();
  options.timeout_ms = timeout_.count();
  options.id = &member_.ids.at(which);
  options.rank = rank;
  options.size = size;
  options.device = device_.c_str();
  return options;
}

void Gpu::join(const tw_init_options& chosen) {
  comm = init(chosen);
  use(new_stream());
}

void Gpu::use(CUstream next) {
  comm.set_stream(next);
  stream = next;
}

CUstream Gpu::new_stream(unsigned flags) {
  const OwnCalls own(index);
  CUstream made = nullptr;
  must(cuStreamCreate(&made, flags));
  releases_.emplace_back([made] { cuStreamDestroy(made); });
  return made;
}

void* Gpu::allocate(size_t bytes) {
  const OwnCalls own(index);
  CUdeviceptr address = 0;
  must(cuMemAlloc(&address, bytes));
  releases_.emplace_back([address] { cuMemFree(address); });
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void Gpu::enqueue(std::function<void()> work) {
  const OwnCalls own(index);
  must(cuLaunchHostFunc(
      stream, [](void* kept) { (*static_cast<std::function<void()>*>(kept))(); },
      &works_.emplace_back(std::move(work))));
}

std::atomic<bool>& Gpu::hold() {
  std::atomic<bool>& flag = flags_.emplace_back();
  enqueue([&flag] { await([&] { return flag.load(); }); });
  return flag;
}

void Gpu::wait() const {
  const OwnCalls own(index);
  must(cuStreamSynchronize(stream));
}

Graph::Graph(const Gpu& gpu, const std::function<void()>& calls, CUstreamCaptureMode mode)
    : gpu_(gpu) {
  CUstream origin = gpu.stream;
  {
    const OwnCalls own(gpu.index);
    must(cuStreamBeginCapture(origin, mode));
  }
  const auto end = [&] {
    const OwnCalls own(gpu.index);
    CUgraph graph = nullptr;
    must(cuStreamEndCapture(origin, &graph));
    must(cuGraphInstantiateWithFlags(&executable_, graph, 0));
    must(cuGraphDestroy(graph));
  };
  try {
    calls();
  } catch (...) {
    end();
    destroy();
    throw;
  }
  end();
}

void Graph::replay() const {
  const OwnCalls own(gpu_.index);
  must(cuGraphLaunch(executable_, gpu_.stream));
}

void Graph::destroy() {
  if (executable_ == nullptr) return;
  const OwnCalls own(gpu_.index);
  cuGraphExecDestroy(std::exchange(executable_, nullptr));
}

std::string failures_on_gpus(const Rig& rig, const std::function<void(Gpu&)>& body) {
  const auto play = [&](Rank& member) {
    const size_t descriptors = member.rank == 0 ? open_descriptors() : 0;
    member.meet();
    try {
      Gpu gpu(member, rig);
      if (rig.join) gpu.join(gpu.options());
      body(gpu);
    } catch (const std::exception& error) {
      ADD_FAILURE() << "exception: " << error.what();
    }
    expect_thread_as_it_began();
    member.meet();
    if (member.rank != 0) return;
    fake::settle();
    EXPECT_EQ(fake::take_objections(), "");
    EXPECT_EQ(fake::leaks(), "");
    // A sanitizer opens pipes for a moment, in threads that are still starting or ending.
    const Clock::time_point deadline = Clock::now() + 5s;
    await([&] { return open_descriptors() <= descriptors || Clock::now() > deadline; });
    EXPECT_LT(Clock::now(), deadline) << "descriptors have leaked";
  };
  fake::machine() = rig.machine;  // The job's process inherits it.
  return Job(static_cast<int>(rig.gpus.size()), {.threads = true, .join = false, .deadline = 60s},
             play)
      .failures();
}

void run_on_gpus(const Rig& rig, const std::function<void(Gpu&)>& body) {
  const std::string failures = failures_on_gpus(rig, body);
  EXPECT_TRUE(failures.empty()) << failures;
}

}  // namespace tilewire::test
