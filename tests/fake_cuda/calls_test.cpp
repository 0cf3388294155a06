// Calls that run at once or are enqueued: their results, their order and their errors.
#include <optional>
#include <thread>

#include "fake_cuda/play.hpp"
#include "support/expect.hpp"
#include "support/floats.hpp"

namespace tilewire::test {
namespace {

// A rank with no sibling, and two that are each other's.
const std::vector kMixed{0, 1, 1};

TEST(FakeGpuCalls, MatchTheReferenceOnEveryPathAndLayout) {
  for (const std::vector<int>& gpus : {std::vector{2}, kMixed}) {
    run_on_gpus({gpus, kSmall}, [](Gpu& gpu) {
      for (int turn = 0; turn < 2 * std::ssize(kLayouts); ++turn) {
        Layer layer = turn < std::ssize(kLayouts) ? kWaits : kEnqueues;
        layer.dtype = kRowTypes.at(turn % kRowTypes.size());
        layer.invariant = turn % 5 == 0;
        if (turn % 7 == 0) layer.experts = 5000;  // The scratch then outgrows shared memory.
        Style style = path(turn + (turn / kPaths));
        style.layout = kLayouts.at(turn % kLayouts.size());
        style.weights = kWeights.at(turn / 2 % kWeights.size());
        std::vector<int64_t> tokens(gpu.size);
        for (int rank = 0; rank < gpu.size; ++rank) tokens[rank] = (turn + rank) % (kTokens + 1);
        const ExpertParallel ep(gpu.comm, layer.options());
        expect_correct(gpu, ep, Round(layer, turn, tokens), style);
      }
    });
  }
}

TEST(FakeGpuCalls, AreOnlyEnqueuedAndStayInOrderAcrossStreams) {
  run_on_gpus({kMixed, kSmall}, [](Gpu& gpu) {
    const ExpertParallel ep(gpu.comm, kEnqueues.options());
    Play play(gpu, ep, Round(kEnqueues, 0, gpu.size, kTokens), path(3));
    std::atomic<bool>& released = gpu.hold();
    play.dispatch();
    gpu.use(gpu.rank == 0 ? nullptr : gpu.new_stream());
    play.combine();
    gpu.meet();
    released = true;
    gpu.comm.synchronize();
    EXPECT_NO_THROW(play.check());
  });
}

TEST(FakeGpuCalls, InHalvesAreOnlyEnqueuedAndReportAtTheFinish) {
  run_on_gpus({kMixed, kSmall}, [](Gpu& gpu) {
    const ExpertParallel ep(gpu.comm, kEnqueues.options());
    Play play(gpu, ep, Round(kEnqueues, 0, gpu.size, kTokens), path(3));
    play.in_halves = gpu.rank != 1;
    std::atomic<bool>& released = gpu.hold();
    play.both();
    gpu.meet();
    released = true;
    gpu.comm.synchronize();
    EXPECT_NO_THROW(play.check());

    PendingDispatch bad = ep.dispatch_start(play.x, play.x);
    EXPECT_FAILS(bad.finish(), TW_INVALID_ARGUMENT, "expert_ids has shape");
    EXPECT_FAILS(ep.plan(0, play.ids), TW_UNSUPPORTED, "no plans from origins");
    expect_usable(gpu);
  });
}

TEST(FakeGpuCalls, ASiblingMayWaitForTheWholeGpuBetweenThem) {
  run_on_gpus({kTogether, kSmall}, [](Gpu& gpu) {
    const ExpertParallel ep(gpu.comm, kEnqueues.options());
    Play play(gpu, ep, Round(kEnqueues, 0, gpu.size, kTokens));
    for (int turn = 0; turn < 10; ++turn) {
      play.both();
      const OwnCalls own(gpu.index);
      if (turn % gpu.size == gpu.rank) must(cuCtxSynchronize());
    }
    gpu.comm.synchronize();
    EXPECT_NO_THROW(play.check());
  });
}

TEST(FakeGpuCalls, RefuseMemoryOfTheHostOrAnotherGpuOnAllRanks) {
  run_on_gpus({kMixed, kSmall}, [](Gpu& gpu) {
    const ExpertParallel ep(gpu.comm, kWaits.options());
    std::vector<std::byte> host(4 * kKiB);
    const OwnCalls on_other(3);
    CUdeviceptr elsewhere = 0;
    must(cuMemAlloc(&elsewhere, host.size()));
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    for (void* bad : {static_cast<void*>(host.data()), reinterpret_cast<void*>(elsewhere)}) {
      for (const auto matrix : {&Play::x, &Play::ids, &Play::weights, &Play::y, &Play::out}) {
        Play play(gpu, ep, Round(kWaits, 0, gpu.size, kTokens));
        if (matrix == &Play::y) play.dispatch();
        if (gpu.rank == 1) (play.*matrix).data = bad;
        EXPECT_FAILS(matrix == &Play::y ? play.combine() : play.both(), TW_INVALID_ARGUMENT,
                     "rank 1", "is not in the GPU's memory (cuda:1)");
      }
    }
    must(cuMemFree(elsewhere));
    expect_usable(gpu);
  });
}

// Each rank has enqueued a different number of calls behind the bad one.
TEST(FakeGpuCalls, AnEnqueuedErrorSurfacesOnceOnEachRankAtWhateverItCallsNext) {
  run_on_gpus({kMixed, kSmall}, [](Gpu& gpu) {
    const ExpertParallel ep(gpu.comm, kEnqueues.options());
    Round round(kEnqueues, 0, gpu.size, kTokens);
    round.batches[1][3].ids[1] = 12;
    for (int turn = 0; turn < 3; ++turn) {
      Play play(gpu, ep, round);
      std::atomic<bool>& released = gpu.hold();
      play.dispatch();
      if (gpu.rank != 0) play.combine();
      released = true;
      gpu.wait();
      EXPECT_EQ(*static_cast<int64_t*>(fake::contents(play.dispatched.counts)), 0);
      const std::array next{tw_check, tw_synchronize, tw_barrier};
      EXPECT_FAILS(next.at((turn + gpu.rank) % 3)(gpu.comm.handle()), TW_INVALID_ARGUMENT,
                   "rank 1, token 3, slot 1 names expert 12");
      EXPECT_OK(tw_synchronize(gpu.comm.handle()));

      EXPECT_FAILS((play.combine(), gpu.comm.synchronize()), TW_INVALID_ARGUMENT,
                   "the dispatch (plan) failed");
      expect_usable(gpu);
    }
  });
}

TEST(FakeGpuCalls, ARefusalOrAMismatchReachesRanksThatHaveGoneOn) {
  run_on_gpus({kMixed, kSmall}, [](Gpu& gpu) {
    for (int odd = 0; odd < gpu.size; ++odd) {
      const ExpertParallel ep(gpu.comm, kEnqueues.options());
      Play large(gpu, ep, Round(kEnqueues, 0, gpu.size, kTokens + (gpu.rank == odd ? 1 : 0)));
      EXPECT_FAILS((large.both(), gpu.comm.synchronize()), TW_INVALID_ARGUMENT, "max_tokens is 5");

      Play play(gpu, ep, Round(kEnqueues, 0, gpu.size, kTokens));
      EXPECT_FAILS((gpu.rank == odd ? gpu.comm.barrier() : play.both(), gpu.comm.synchronize()),
                   TW_MISMATCH, "called barrier", "called dispatch");
    }
    expect_usable(gpu);
  });
}

TEST(FakeGpuCalls, AKernelsTimeoutNamesTheAbsentRankAndBreaksAll) {
  run_on_gpus({.gpus = kApart, .join = false}, [](Gpu& gpu) {
    // A short timeout could also end the joining, on a busy machine.
    tw_init_options options = gpu.options();
    if (gpu.rank == 0) options.timeout_ms = 1000;
    gpu.join(options);
    const ExpertParallel ep(gpu.comm, kEnqueues.options());
    Play play(gpu, ep, Round(kEnqueues, 0, gpu.size, kTokens));
    if (gpu.rank == 0) {
      play.both();
      EXPECT_FAILS(gpu.comm.synchronize(), TW_TIMEOUT, "waiting for rank 1");
    }
    gpu.meet();
    EXPECT_FAILS(gpu.comm.barrier(), TW_TIMEOUT, "rank 0 timed out");
  });
}

TEST(FakeGpuCalls, APeerThatAbortsOrLeavesEndsAKernelsWait) {
  for (const tw_status status : {TW_ABORTED, TW_PEER_LOST}) {
    run_on_gpus({kApart, kSmall}, [&](Gpu& gpu) {
      const ExpertParallel ep(gpu.comm, kEnqueues.options());
      Play play(gpu, ep, Round(kEnqueues, 0, gpu.size, kTokens));
      if (gpu.rank == 0) play.both();
      gpu.meet();
      if (gpu.rank == 0) {
        EXPECT_FAILS(gpu.comm.synchronize(), status, "rank 1");
      } else if (status == TW_ABORTED) {
        gpu.comm.abort();
      } else {
        gpu.comm.close();
      }
    });
  }
}

TEST(FakeGpuCalls, APeerThatFailsAfterASplitsFirstExchangeEndsTheSplit) {
  std::atomic<std::atomic<bool>*> released{nullptr};
  run_on_gpus({kApart, kSmall}, [&](Gpu& gpu) {
    if (gpu.rank == 0) {
      released = &gpu.hold();
      EXPECT_FAILS(gpu.comm.split(0), TW_ABORTED, "rank 1");
    } else {
      await([&] { return released != nullptr; });
      std::this_thread::sleep_for(50ms);  // Rank 0 has then, most likely, enqueued its exchange.
      fake::thread().sabotage = {"cuEventQuery", 1};
      EXPECT_FAILS(gpu.comm.split(0), TW_SYSTEM_ERROR, "CUDA_ERROR_UNKNOWN");
      gpu.wait();
      *released.load() = true;
    }
    gpu.meet();
  });
}

TEST(FakeGpuCalls, AnotherThreadsCheckLeavesAnErrorForTheThreadThatMadeTheCall) {
  run_on_gpus({kApart, kSmall}, [](Gpu& gpu) {
    const ExpertParallel ep(gpu.comm, kEnqueues.options());
    Round round(kEnqueues, 0, gpu.size, kTokens);
    round.batches[1][2].ids[0] = 99;
    Play play(gpu, ep, round);
    play.dispatch();
    gpu.wait();
    std::thread([&] { EXPECT_FAILS(gpu.comm.check(), TW_MISMATCH, "enqueued call"); }).join();
    EXPECT_FAILS(gpu.comm.check(), TW_INVALID_ARGUMENT, "expert 99");
    expect_usable(gpu);
  });
}

TEST(FakeGpuCalls, NothingIsAllocatedOnceAKernelHasTimedOut) {
  run_on_gpus({kApart, kSmall, 1s}, [](Gpu& gpu) {
    if (gpu.rank == 0) {
      const ExpertParallel ep(gpu.comm, kEnqueues.options());
      Play play(gpu, ep, Round(kEnqueues, 0, gpu.size, kTokens));
      play.dispatch();
      gpu.wait();
      EXPECT_FAILS(gpu.comm.alloc(1), TW_TIMEOUT, "rank 0");
    }
    gpu.meet();
  });
}

TEST(FakeGpuCalls, CloseFinishesThemAndTheirResultsOutliveIt) {
  run_on_gpus({kMixed, kSmall}, [](Gpu& gpu) {
    const ExpertParallel ep(gpu.comm, kEnqueues.options());
    const Round round(kEnqueues, 0, gpu.size, kTokens);
    Play play(gpu, ep, round);
    const Exchange reference(gpu.comm, ep, round);
    play.both();
    gpu.comm.close();
    EXPECT_NO_THROW(play.check());
    gpu.meet();
    tw_matrix rows = contents(play.dispatched.rows);
    rows.rows = reference.row_count();
    EXPECT_NO_THROW(
        reference.check_rows(rows, static_cast<int64_t*>(fake::contents(play.dispatched.counts))));
  });
}

}  // namespace
}  // namespace tilewire::test
