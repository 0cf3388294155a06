// Calls take their turn on the caller's stream, and nothing else orders them.
#include <deque>
#include <stdexcept>
#include <thread>
#include <utility>

#include "cuda/exchange.hpp"

namespace tilewire::test {
namespace {

using GpuStream = OnGpu;

// Stands for a slow kernel, behind which the next call's inputs are written.
void delay(const Gpu& gpu) {
  gpu.on_host([time = full() ? 10ms : 2ms] { std::this_thread::sleep_for(time); });
}

// Enqueues a few rounds with no wait between them, and only then looks at the results.
void play_burst(Gpu& gpu, const ExpertParallel& ep, const Layer& layer, int first) {
  constexpr int kRounds = 10;
  std::deque<GpuExchange> rounds;
  for (int number = first; number < first + kRounds; ++number) {
    rounds.emplace_back(gpu, ep, Round(layer, number, gpu.size), path(number));
  }
  const auto is_held = [](int index) { return index % 3 == 0; };
  for (int index = 0; index < kRounds; ++index) {
    const uint64_t late = noise(first, index) % (2 * gpu.size);
    if (std::cmp_equal(late, gpu.rank)) delay(gpu);
    rounds[index].enqueue_dispatch();
    if (std::cmp_equal(late, gpu.size + gpu.rank)) delay(gpu);
    rounds[index].enqueue_combine();
    if (is_held(index)) continue;

    // Whatever takes the freed blocks must not touch them before the round has ended.
    const size_t bytes = rounds[index].y().rows * rounds[index].y().row_stride;
    rounds[index].release();
    const Buffer heirs[] = {gpu.comm.alloc(bytes), gpu.comm.alloc(bytes)};
    for (const Buffer& heir : heirs) gpu.scribble(heir.data(), bytes);
  }
  gpu.comm.synchronize();
  for (int index = 0; index < kRounds; ++index) {
    if (is_held(index)) rounds[index].check_rows();
    rounds[index].check_sums();
  }
}

TEST_F(GpuStream, InputsMayBeWrittenLateAndReusedAtOnce) {
  run_threads({1, 3}, [](Gpu& gpu) {
    for (const int64_t cap : kCaps) {
      const Layer layer{.max_tokens = cap};
      const ExpertParallel ep(gpu.comm, layer.options());
      for (int first = 0; first < repeats(80, 1000); first += 10) play_burst(gpu, ep, layer, first);
    }
  });
}

TEST_F(GpuStream, ALayerWithMaxTokensNeverWaitsForIt) {
  run_threads({1, 3}, [](Gpu& gpu) {
    const Layer layer{.max_tokens = 32};
    const ExpertParallel ep(gpu.comm, layer.options());
    for (const Layout layout : {Layout::kContiguous, Layout::kColumnMajor}) {
      for (int turn = 0; turn < kPaths; ++turn) {
        const Style style{.places = path(turn).places, .weights = kWeights[turn], .layout = layout};
        // The driver may wait for the GPU when it first loads a kernel.
        expect_correct(gpu, ep, Round(layer, 0, gpu.size), style);
        GpuExchange exchange(gpu, ep, Round(layer, 1, gpu.size), style);
        gpu.meet();
        {
          const Gate gate(gpu);
          exchange.enqueue_dispatch();
          exchange.enqueue_combine();
          exchange.release();
          gpu.comm.check();
          gpu.meet();
          if (!gate.holds()) throw std::runtime_error("a call has waited for the stream");
        }
        gpu.comm.synchronize();
        EXPECT_EQ(cudaStreamQuery(gpu.stream()), cudaSuccess) << "synchronize left work behind";
        exchange.check_sums();
      }
    }
  });
}

TEST_F(GpuStream, ANewOneComesBehindAllThatTheOldOneHolds) {
  run_threads({1, 3}, [](Gpu& gpu) {
    const Stream side;
    // Ranks that share a process cannot share its default stream.
    const std::array streams{gpu.stream(), side.handle(), gpu.size == 1 ? nullptr : side.handle()};
    for (int number = 0; number < 24; ++number) {
      const Layer layer{.max_tokens = kCaps[number / 12]};
      const ExpertParallel ep(gpu.comm, layer.options());
      GpuExchange exchange(gpu, ep, Round(layer, number, gpu.size), path(number));
      delay(gpu);
      exchange.write_inputs();
      gpu.use(streams[(number + 1) % 3]);
      exchange.call_dispatch();
      delay(gpu);
      exchange.answer();
      gpu.use(streams[(number + 2) % 3]);
      exchange.call_combine();
      exchange.check_rows();
      exchange.check_sums();
      gpu.use(streams[0]);
    }
  });
}

}  // namespace
}  // namespace tilewire::test
