// The GPU's memory: who owns it, and what happens when it runs out.
#include <fmt/format.h>

#include <deque>

#include "cuda/exchange.hpp"

namespace tilewire::test {
namespace {

using GpuMemory = OnGpu;

bool is_on_gpu(const void* data) {
  cudaPointerAttributes attributes{};
  must(cudaPointerGetAttributes(&attributes, data), "cudaPointerGetAttributes");
  return attributes.type == cudaMemoryTypeDevice;
}

TEST_F(GpuMemory, HoldsResultsThatNeverChangeEvenPastClose) {
  run_threads({1, 3}, [](Gpu& gpu) {
    const Layer layers[] = {{}, {.max_tokens = 32}};
    const ExpertParallel eps[] = {{gpu.comm, layers[0].options()}, {gpu.comm, layers[1].options()}};
    const auto round = [&](int number) {
      return Round(layers[number % 2], number, gpu.size, 1 + number % 32);
    };
    const Buffer buffer = gpu.comm.alloc(kKiB);
    std::vector<std::byte> contents = pattern(1, kKiB);
    gpu.upload(buffer.data(), contents.data(), kKiB);
    EXPECT_TRUE(is_on_gpu(buffer.data()));

    std::deque<GpuExchange> held;
    for (int number = 0; number < 16; ++number) {
      held.emplace_back(gpu, eps[number % 2], round(number), path(number / 2 % 2))
          .dispatch()
          .combine();
      EXPECT_TRUE(is_on_gpu(held.back().dispatched.rows.data)) << "round " << number;
      EXPECT_TRUE(is_on_gpu(held.back().dispatched.counts)) << "round " << number;
    }
    for (int number = 16; number < repeats(64, 500); ++number) {
      expect_correct(gpu, eps[number % 2], round(number), path(number / 2));
      if (number % 20 == 0) gpu.comm.trim();
    }

    // Closing finishes what is enqueued.
    GpuExchange& last = held.emplace_back(gpu, eps[1], round(1001), path(3));
    last.enqueue_dispatch();
    last.enqueue_combine();
    gpu.comm.close();
    gpu.meet();
    for (GpuExchange& exchange : held) {
      exchange.check_rows();
      exchange.check_sums();
    }
    gpu.download(contents.data(), buffer.data(), kKiB);
    EXPECT_TRUE(has_pattern(contents.data(), 1, kKiB));
  });
}

TEST_F(GpuMemory, RunningOutOnOneRankFailsTheCallOnAllAndHarmsNothing) {
  run_threads({1, 3}, [](Gpu& gpu) {
    for (const size_t bytes : {GpuOptions{}.memory_limit + 1, SIZE_MAX}) {
      EXPECT_FAILS(gpu.comm.alloc(bytes), TW_OUT_OF_MEMORY) << ", " << bytes << " bytes";
    }
    for (const int64_t cap : kCaps) {
      SCOPED_TRACE(fmt::format("max_tokens {}", cap));
      const Layer layer{.hidden = 4096, .dtype = TW_FLOAT32, .max_tokens = cap};
      const ExpertParallel ep(gpu.comm, layer.options());
      GpuExchange first(gpu, ep, Round(layer, 0, gpu.size), path(1));
      GpuExchange more(gpu, ep, Round(layer, 1, gpu.size), path(1));
      first.dispatch();

      std::vector<Buffer> ballast;
      while (gpu.rank == 0 && ballast.size() < GpuOptions{}.memory_limit / (8 * kMiB)) {
        if (STATUS_OF(ballast.push_back(gpu.comm.alloc(8 * kMiB))) != TW_OK) break;
      }
      std::vector<Dispatched> held;
      const auto hold_more = [&] {
        while (held.size() < 40) {
          more.enqueue_dispatch();
          gpu.comm.synchronize();
          held.push_back(std::move(more.dispatched));
        }
      };
      EXPECT_FAILS(hold_more(), TW_OUT_OF_MEMORY, "rank 0");

      held.clear();
      ballast.clear();
      first.check_rows();
      first.combine();
      more.dispatch().combine();
    }
  });
}

size_t free_bytes() {
  size_t free = 0;
  size_t total = 0;
  must(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return free;
}

size_t descriptors() { return list_directory("/proc/self/fd").size(); }

TEST_F(GpuMemory, AllComesBackWhenCommunicatorsClose) {
  const std::vector<tw_unique_id> ids = unique_ids(repeats(6, 50));
  const auto open_and_close = [&](Gpu& gpu) {
    size_t free_before = 0;
    size_t descriptors_before = 0;
    for (const tw_unique_id& id : ids) {
      {
        Gpu brief(gpu.self, join_on_gpu(gpu.self, id));
        expect_usable(brief);
        gpu.meet();
      }
      gpu.meet();
      // The first has made what the driver keeps.
      if (&id == ids.data()) {
        free_before = free_bytes();
        descriptors_before = descriptors();
      }
      gpu.meet();
    }
    // The driver's pages are 2 MiB, so even a small block lost each time would show.
    EXPECT_GE(free_bytes() + 8 * kMiB, free_before);
    EXPECT_LE(descriptors(), descriptors_before + 2);
    gpu.meet();
  };
  run_threads({2}, open_and_close);
  run_processes(2, open_and_close);
}

}  // namespace
}  // namespace tilewire::test
