// Windows in a GPU's memory, from the host and from the caller's own kernels.
#include <algorithm>
#include <numeric>
#include <thread>

#include "cuda/exchange.hpp"
#include "cuda/user_kernels.hpp"

namespace tilewire::test {
namespace {

using GpuWindows = OnGpu;
using Bytes = std::vector<uint8_t>;

Bytes pattern(size_t bytes, int rank, int round) {
  Bytes values(bytes);
  std::iota(values.begin(), values.end(), (rank * 31) + round);
  return values;
}

Bytes read(const Gpu& gpu, const void* source, size_t bytes) {
  Bytes values(bytes);
  gpu.download(values.data(), source, bytes);
  return values;
}

int next_of(const Gpu& gpu) { return (gpu.rank + 1) % gpu.size; }
int previous_of(const Gpu& gpu) { return (gpu.rank + gpu.size - 1) % gpu.size; }

void pass_round_a_ring(Gpu& gpu) {
  constexpr size_t kBytes = 100'003;
  const Window window = gpu.comm.window(kBytes + 1);
  EXPECT_EQ(read(gpu, window.data<char>(), kBytes), Bytes(kBytes));
  const DeviceBytes local = gpu.allocate(kBytes);
  for (int round = 1; round <= 3; ++round) {
    gpu.comm.barrier();
    gpu.upload(local.get(), pattern(kBytes, gpu.rank, round).data(), kBytes);
    window.put_signal(next_of(gpu), 1, local.get(), kBytes);
    gpu.scribble(local.get(), kBytes);
    EXPECT_EQ(window.wait(previous_of(gpu), round), round);
    EXPECT_EQ(read(gpu, window.data<char>() + 1, kBytes), pattern(kBytes, previous_of(gpu), round));
    window.get(next_of(gpu), 1, local.get(), kBytes);
    EXPECT_EQ(read(gpu, local.get(), kBytes), pattern(kBytes, gpu.rank, round));
  }
}

TEST_F(GpuWindows, PutsGetsAndSignalsGoRoundARing) {
  run_threads(kAllSizes, pass_round_a_ring);
  run_processes(2, pass_round_a_ring);
}

TEST_F(GpuWindows, BadCallsAndATimeoutBreakNothingAndTheMemoryReturns) {
  run_threads({2}, [](Gpu& gpu) {
    const uint64_t before = gpu.comm.info().used_bytes;
    {
      const Window window = gpu.comm.window(256);
      const int on_host = 0;
      EXPECT_FAILS(window.put(0, 0, &on_host, sizeof(on_host)), TW_INVALID_ARGUMENT,
                   "not in the GPU's memory");
      EXPECT_FAILS(window.put(gpu.rank, 8, window.data<char>(), 16), TW_INVALID_ARGUMENT,
                   "overlap");
      EXPECT_FAILS(tw_wait(window.handle(), 0, 0, 1, 20, nullptr), TW_TIMEOUT, "0 of 1");
    }
    gpu.comm.barrier();
    gpu.comm.trim();
    EXPECT_EQ(gpu.comm.info().used_bytes, before);
    expect_usable(gpu);
  });
}

void reduce_and_pass_on(Gpu& gpu) {
  constexpr size_t kBytes = kReducedValues * sizeof(float);
  const Window parts = gpu.comm.window(gpu.size * kBytes, kReduceSignals);
  const Window ring = gpu.comm.window(kBytes);
  const DeviceBytes local = gpu.allocate(kBytes);
  for (int round = 1; round <= 3; ++round) {
    std::vector<float> values(kReducedValues);
    std::vector<float> sums(kReducedValues);
    for (int i = 0; i < std::ssize(values); ++i) {
      values[i] = static_cast<float>((round * i) + gpu.rank);
      const int sum = (gpu.size * round * i) + (gpu.size * (gpu.size - 1) / 2);
      sums[i] = static_cast<float>(sum);
    }
    gpu.upload(local.get(), values.data(), kBytes);
    launch_all_reduce(gpu.comm, parts, reinterpret_cast<float*>(local.get()), round);
    gpu.download(values.data(), local.get(), kBytes);
    EXPECT_EQ(values, sums);

    const size_t bytes = kBytes - round + 1;
    gpu.upload(local.get(), pattern(bytes, gpu.rank, round).data(), bytes);
    launch_pass_on(gpu.comm, ring, local.get(), bytes, round);
    EXPECT_EQ(read(gpu, ring.data<char>(), bytes), pattern(bytes, previous_of(gpu), round));
  }
}

TEST_F(GpuWindows, TheCallersKernelsPutSignalAndWait) {
  run_threads(kAllSizes, reduce_and_pass_on);
  run_processes(2, reduce_and_pass_on);
}

TEST_F(GpuWindows, TheCallersKernelsSanitized) {
  run_threads({1}, {.timeout = 30s, .deadline = 120s}, reduce_and_pass_on);
}

TEST_F(GpuWindows, ARankMayCloseAsSoonAsItsOwnKernelHasEnded) {
  run_processes(2, [](Gpu& gpu) {
    const Window window = gpu.comm.window(16);
    const DeviceBytes local = gpu.allocate(16);
    gpu.upload(local.get(), pattern(16, gpu.rank, 0).data(), 16);
    if (gpu.rank == 0) std::this_thread::sleep_for(100ms);  // Its peer is napping by then.
    launch_pass_on(gpu.comm, window, local.get(), 16, gpu.rank);
    if (gpu.rank == 0) return;
    EXPECT_EQ(read(gpu, window.data<char>(), 16), pattern(16, 0, 0));
  });
}

TEST_F(GpuWindows, AKernelThatWaitsInVainTimesOutAndLeavesTheGpuUsable) {
  run_threads({1}, {.timeout = 1s}, [](Gpu& gpu) {
    const Window window = gpu.comm.window(16);
    const DeviceBytes local = gpu.allocate(16);
    gpu.upload(local.get(), pattern(16, 0, 0).data(), 16);
    EXPECT_FAILS(launch_pass_on(gpu.comm, window, local.get(), 16, 2), TW_TIMEOUT, "its kernel");
    EXPECT_EQ(read(gpu, window.data<char>(), 16), pattern(16, 0, 0));
  });
}

}  // namespace
}  // namespace tilewire::test
