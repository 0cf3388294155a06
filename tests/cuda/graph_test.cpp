// Calls that are captured in CUDA graphs and replayed.
#include "cuda/graph.hpp"

#include <fmt/format.h>

#include <deque>

namespace tilewire::test {
namespace {

using GpuGraph = OnGpu;

Layer capturable() { return {.max_tokens = 64}; }

void replay_among_plain_calls(Gpu& gpu, int replays) {
  constexpr std::array kTokens{1, 8, 64, 8};
  const Layer layer = capturable();
  const ExpertParallel ep(gpu.comm, layer.options());
  const ExpertParallel waiting_ep(gpu.comm, Layer{}.options());
  std::deque<GpuExchange> exchanges;
  std::deque<Graph> graphs;
  for (int turn = 0; turn < kPaths; ++turn) {
    exchanges.emplace_back(gpu, ep, Round(layer, -1, gpu.size, kTokens[turn]),
                           Style{path(turn).places, kWeights[turn % 2]});
    graphs.emplace_back(gpu, exchanges.back());
  }
  for (int number = 0; number < replays; ++number) {
    const size_t turn = number < kPaths ? number : noise(number) % kPaths;
    Round round(layer, number, gpu.size, kTokens[turn]);
    // Fewer rows than before must not bring an earlier replay's back.
    if (number % 5 == 4) {
      round.route([](const Token& token, int64_t slot) {
        return noise(token.key, slot) % 4 == 0 ? token.ids[slot] : -1;
      });
    }
    expect_replay_correct(gpu, graphs[turn], exchanges[turn], round);
    if (number % 7 == 2) expect_correct(gpu, ep, Round(layer, -number, gpu.size), path(number));
    if (number % 11 == 3) {
      expect_correct(gpu, waiting_ep, Round({}, -number, gpu.size), path(number));
    }
  }
}

TEST_F(GpuGraph, ReplaysWithNewDataAndRoutingAmongPlainCalls) {
  run_threads({1, 3, 8}, [](Gpu& gpu) {
    replay_among_plain_calls(gpu, repeats(gpu.size == 3 ? 300 : 60, 1000));
  });
}

TEST_F(GpuGraph, ReplaysBetweenProcesses) {
  run_processes(2, [](Gpu& gpu) { replay_among_plain_calls(gpu, repeats(16, 1000)); });
}

TEST_F(GpuGraph, MayHoldEitherCallAloneAndBeReplayedBackToBack) {
  run_threads({1, 3}, [](Gpu& gpu) {
    const ExpertParallel ep(gpu.comm, capturable().options());
    for (int turn = 0; turn < kPaths; ++turn) {
      GpuExchange exchange(gpu, ep, Round(capturable(), 0, gpu.size),
                           {.places = path(turn).places, .layout = kLayouts[turn]});
      const Graph dispatch(gpu, [&] { exchange.call_dispatch(); });
      const Graph combine(gpu, [&] {
        exchange.answer();
        exchange.call_combine();
      });
      for (int number = 1; number <= 2; ++number) {
        exchange.load(Round(capturable(), number, gpu.size));
        exchange.write_inputs();
        for (int again = 0; again < 8; ++again) {
          dispatch.replay();
          combine.replay();
        }
        gpu.comm.synchronize();
        exchange.check_rows();
        exchange.check_sums();
      }
    }
  });
}

TEST_F(GpuGraph, ReportsABadIdOfOneReplayAndRunsTheNext) {
  run_threads({1, 3}, [](Gpu& gpu) {
    const ExpertParallel ep(gpu.comm, capturable().options());
    Round round(capturable(), 0, gpu.size);
    GpuExchange exchange(gpu, ep, round, path(3));
    const Graph graph(gpu, exchange);
    expect_replay_correct(gpu, graph, exchange, round);

    round.batches.back()[17].ids[1] = 12;
    exchange.load(round);
    exchange.write_inputs();
    EXPECT_SURFACES(gpu, graph.replay(), TW_INVALID_ARGUMENT, fmt::format("rank {}", gpu.size - 1),
                    "token 17", "expert 12");
    EXPECT_EQ(exchange.counts(), std::vector<int64_t>(ep.local_experts().size()));
    expect_replay_correct(gpu, graph, exchange, Round(capturable(), 1, gpu.size));
  });
}

TEST_F(GpuGraph, ACallThatWaitsSaysThatItCannotBeCapturedAndFailsAlone) {
  run_threads({1, 2}, [](Gpu& gpu) {
    const ExpertParallel ep(gpu.comm, Layer{}.options());
    GpuExchange open(gpu, ep, Round({}, 0, gpu.size));
    GpuExchange next(gpu, ep, Round({}, 1, gpu.size));
    open.dispatch();
    // The capture survives too, or this would throw.
    const Graph graph(gpu, [&] {
      next.write_inputs();
      if (!gpu.is_last()) return;
      EXPECT_FAILS(next.call_dispatch(), TW_INVALID_ARGUMENT, "captured");
      EXPECT_FAILS(open.call_combine(), TW_INVALID_ARGUMENT, "captured");
      EXPECT_FAILS(gpu.comm.barrier(), TW_INVALID_ARGUMENT, "captured");
    });
    open.combine();
    next.dispatch().combine();
  });
}

uint64_t used_bytes(const Gpu& gpu) {
  gpu.comm.synchronize();
  gpu.comm.trim();
  return gpu.comm.info().used_bytes;
}

void expect_blocks_live_with_graph(Gpu& gpu, const Style& style) {
  const ExpertParallel ep(gpu.comm, capturable().options());
  const Round round(capturable(), 0, gpu.size);
  expect_correct(gpu, ep, round, style);
  const uint64_t before = used_bytes(gpu);
  {
    GpuExchange exchange(gpu, ep, round, style);
    const Graph graph(gpu, exchange);
    const size_t bytes = exchange.dispatched.rows.rows * exchange.dispatched.rows.row_stride;
    exchange.release();  // Nothing below reuses the memory that is not the library's.
    EXPECT_GE(used_bytes(gpu), before + bytes);

    std::vector<Buffer> others(8);
    std::vector<std::byte> contents = pattern(1, bytes);
    for (Buffer& other : others) {
      other = gpu.comm.alloc(bytes);
      gpu.upload(other.data(), contents.data(), bytes);
    }
    exchange.write_inputs();
    graph.replay();
    gpu.comm.synchronize();
    exchange.check_sums();
    for (const Buffer& other : others) {
      gpu.download(contents.data(), other.data(), bytes);
      EXPECT_TRUE(has_pattern(contents.data(), 1, bytes)) << "the replay wrote to a new buffer";
    }
  }
  // The driver says on a thread of its own that the graph is gone.
  const auto start = Clock::now();
  await([&] { return used_bytes(gpu) <= before || ms_since(start) > 1000; });
  EXPECT_LE(used_bytes(gpu), before);
}

TEST_F(GpuGraph, KeepsItsFreedBlocksUntilItIsDestroyed) {
  run_threads({1, 2}, [](Gpu& gpu) {
    for (const Place place : {Place::kOverRows, Place::kPrivate}) {
      SCOPED_TRACE(fmt::format("place {}", static_cast<int>(place)));
      expect_blocks_live_with_graph(gpu, {.places = {place}});
    }
  });
}

}  // namespace
}  // namespace tilewire::test
