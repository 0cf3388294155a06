// A small subset for `compute-sanitizer --target-processes all`. That may run a process's kernels
// one at a time, so no process here has two ranks.
#include "cuda/graph.hpp"

namespace tilewire::test {
namespace {

using GpuSubset = OnGpu;

constexpr GpuOptions kPatient{.timeout = 30s, .deadline = 120s, .memory_limit = 64 * kMiB};

TEST_F(GpuSubset, ShapesAndLayoutsSanitized) {
  run_threads({1}, kPatient, [](Gpu& gpu) {
    const Layer layers[] = {{3, 1, 1, TW_FLOAT16},        {12, 7, 3, TW_FLOAT32},
                            {1025, 100, 33, TW_BFLOAT16}, {64, 5120, 6, TW_FLOAT16},
                            {12, 4099, 2, TW_BFLOAT16},   {12, 256, 8, TW_FLOAT32, true}};
    int number = 0;
    for (const Layer& layer : layers) {
      expect_correct_on_both_layers(gpu, Round(layer, number, 1, 9), path(number));
      ++number;
    }
    for (const Layout layout : kLayouts) {
      const Style style{path(number).places, kWeights[number % 2], kFloatTypes[number % 4],
                        number % 2 ? TW_INT32 : TW_INT64, layout};
      expect_correct(gpu, Round({.hidden = 72}, ++number, 1, 5), style);
    }
    expect_correct_on_both_layers(gpu, Round({}, 0, 1, 0), {});
    expect_correct_on_both_layers(gpu, Round({.hidden = 8, .top_k = 8}, 0, 1, 1500), {});
  });
}

TEST_F(GpuSubset, GraphAndBadIdSanitized) {
  run_threads({1}, kPatient, [](Gpu& gpu) {
    const Layer layer{.max_tokens = 32};
    const ExpertParallel ep(gpu.comm, layer.options());
    Round round(layer, 0, 1);
    round.batches[0][17].ids[1] = 1 << 30;
    GpuExchange exchange(gpu, ep, round, path(2));
    EXPECT_SURFACES(gpu, exchange.enqueue_dispatch(), TW_INVALID_ARGUMENT, "token 17");

    const Graph graph(gpu, exchange);
    for (const int number : {1, 2}) {
      expect_replay_correct(gpu, graph, exchange, Round(layer, number, 1));
    }
  });
}

TEST_F(GpuSubset, TwoProcessesSanitized) {
  run_processes(2, kPatient, [](Gpu& gpu) {
    expect_correct_on_both_layers(gpu, Round({.hidden = 264, .top_k = 4}, 0, {9, 5}), path(3));
    expect_correct(gpu, Round({.hidden = 67}, 1, {0, 5}), path(1));
    expect_correct(gpu, Round({.hidden = 72, .invariant = true}, 2, 2, 5), path(1));
  });
}

}  // namespace
}  // namespace tilewire::test
