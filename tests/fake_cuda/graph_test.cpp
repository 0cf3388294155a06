// What may be captured, and how long a graph's blocks are its own.
#include <cstring>

#include "fake_cuda/play.hpp"
#include "support/expect.hpp"

namespace tilewire::test {
namespace {

Round round_of(const Gpu& gpu, int number = 0) { return {kEnqueues, number, gpu.size, kTokens}; }

// The driver says that a graph is gone only some time after it is.
uint64_t settled_bytes(const Gpu& gpu) {
  fake::settle();
  gpu.comm.trim();
  return gpu.comm.info().used_bytes;
}

void destroy(Graph& graph) {
  graph.destroy();
  fake::settle();
}

TEST(FakeGpuGraph, ReplaysWithNewDataEvenIfCapturedInTheStrictestMode) {
  run_on_gpus({{0, 1, 1}, kSmall}, [](Gpu& gpu) {
    const ExpertParallel ep(gpu.comm, kEnqueues.options());
    Style style = path(3);
    style.layout = Layout::kColumnMajor;
    Play play(gpu, ep, round_of(gpu), style);
    CUstream origin = gpu.new_stream();
    gpu.wait();
    gpu.meet();
    gpu.stream = origin;
    Graph graph(
        gpu,
        [&] {
          gpu.use(origin);
          play.both();
        },
        CU_STREAM_CAPTURE_MODE_GLOBAL);
    gpu.meet();
    for (int number = 1; number <= 3; ++number) {
      play.load(round_of(gpu, number));
      graph.replay();
      gpu.comm.synchronize();
      EXPECT_NO_THROW(play.check());
      expect_usable(gpu);
    }
    destroy(graph);
  });
}

TEST(FakeGpuGraph, WhatWouldWaitIsRefusedOnOneRankAloneAndSpoilsNothing) {
  run_on_gpus({kApart, kSmall}, [](Gpu& gpu) {
    if (gpu.rank == 0) {
      const ExpertParallel waits(gpu.comm, kWaits.options());
      const ExpertParallel enqueues(gpu.comm, kEnqueues.options());
      Play waiting(gpu, waits, Round(kWaits, 0, gpu.size, kTokens));
      Play large(gpu, enqueues, Round(kEnqueues, 0, gpu.size, kTokens + 1));
      Graph graph(gpu, [&] {
        EXPECT_FAILS(waiting.dispatch(), TW_INVALID_ARGUMENT, "cannot be captured");
        EXPECT_FAILS(large.dispatch(), TW_INVALID_ARGUMENT, "max_tokens");
        EXPECT_FAILS(gpu.comm.barrier(), TW_INVALID_ARGUMENT, "cannot be captured");
        EXPECT_FAILS(gpu.comm.split(0), TW_INVALID_ARGUMENT, "cannot be captured");
        EXPECT_FAILS(gpu.comm.window(8), TW_INVALID_ARGUMENT, "cannot be captured");
        EXPECT_FAILS(gpu.comm.synchronize(), TW_INVALID_ARGUMENT, "being captured");
        EXPECT_FAILS(ExpertParallel(gpu.comm, kWaits.options()), TW_INVALID_ARGUMENT, "captured");
        EXPECT_OK(tw_check(gpu.comm.handle()));
        EXPECT_OK(tw_trim(gpu.comm.handle()));
      });
      destroy(graph);
    }
    gpu.meet();
    expect_usable(gpu);
  });
}

TEST(FakeGpuGraph, ReusesBlocksWithinItselfAndKeepsThemUntilItsLastReplayEnds) {
  run_on_gpus({{0}, kSmall}, [](Gpu& gpu) {
    const ExpertParallel ep(gpu.comm, kEnqueues.options());
    Play play(gpu, ep, round_of(gpu));
    const uint64_t before = settled_bytes(gpu);
    std::vector<uint64_t> used;
    Graph graph(gpu, [&] {
      for (int layer = 0; layer < 4; ++layer) {
        play.both();
        play.dispatched = {};
        used.push_back(gpu.comm.info().used_bytes);
      }
    });
    EXPECT_GT(used.front(), before);
    EXPECT_EQ(used.back(), used.front());
    EXPECT_EQ(settled_bytes(gpu), used.back());

    std::atomic<bool>& released = gpu.hold();
    graph.replay();
    graph.destroy();
    gpu.comm.trim();
    EXPECT_EQ(gpu.comm.info().used_bytes, used.back());
    released = true;
    EXPECT_EQ(settled_bytes(gpu), before);
    EXPECT_NO_THROW(play.check());
  });
}

TEST(FakeGpuGraph, KeepsTheLayerAndThePlanThatItWasCapturedWith) {
  run_on_gpus({kApart, kSmall}, [](Gpu& gpu) {
    ExpertParallel ep(gpu.comm, kEnqueues.options());
    Play earlier(gpu, ep, round_of(gpu, 1));
    Play play(gpu, ep, round_of(gpu, 2));
    earlier.dispatch();
    gpu.wait();
    Graph graph(gpu, [&] {
      earlier.combine();
      play.both();
    });
    earlier.dispatched = {};
    play.dispatched = {};
    ep.reset();
    std::vector<Buffer> others(100);
    for (Buffer& other : others) {
      other = gpu.comm.alloc(1);
      gpu.enqueue([data = fake::contents(other.data())] { std::memset(data, 0xFF, 128); });
    }
    ep = ExpertParallel(gpu.comm, kEnqueues.options());  // The experts' check asks it.
    graph.replay();
    gpu.comm.synchronize();
    EXPECT_NO_THROW(earlier.check());
    EXPECT_NO_THROW(play.check());
    destroy(graph);
  });
}

TEST(FakeGpuGraph, DoesNothingAfterCloseAndItsMemoryComesBackByTheNextInit) {
  run_on_gpus({{0}, kSmall}, [](Gpu& gpu) {
    {
      const ExpertParallel ep(gpu.comm, kEnqueues.options());
      Play play(gpu, ep, round_of(gpu));
      Graph graph(gpu, [&] { play.both(); });
      graph.replay();
      gpu.comm.close();
      EXPECT_NO_THROW(play.check());
      graph.replay();
      gpu.wait();
      const auto* counts = static_cast<int64_t*>(fake::contents(play.dispatched.counts));
      EXPECT_EQ(std::count(counts, counts + kEnqueues.experts, 0), kEnqueues.experts);
      destroy(graph);
    }
    gpu.join(gpu.options(1));
    const std::string live = fake::leaks();
    EXPECT_EQ(live.find("mapping"), live.rfind("mapping")) << "two arenas are mapped";
  });
}

TEST(FakeGpuGraph, MayBeCapturedFromABlockingStreamWhileTheDefaultOneIsInUse) {
  run_on_gpus({{0}, kSmall}, [](Gpu& gpu) {
    gpu.use(nullptr);
    const ExpertParallel ep(gpu.comm, kEnqueues.options());
    Play play(gpu, ep, round_of(gpu));
    play.dispatch();
    gpu.stream = gpu.new_stream(CU_STREAM_DEFAULT);
    Graph graph(gpu, [&] {
      gpu.use(gpu.stream);
      play.combine();
    });
    graph.replay();
    gpu.comm.synchronize();
    EXPECT_NO_THROW(play.check());
    destroy(graph);
  });
}

}  // namespace
}  // namespace tilewire::test
