// Dispatch and combine as a start and a finish.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <deque>
#include <set>
#include <thread>

#include "support/allocations.hpp"
#include "support/sim.hpp"
#include "support/support.hpp"

namespace tilewire::test {
namespace {

// A round whose calls are made in halves.
struct Halves : Exchange {
  Halves(const Comm& comm, const ExpertParallel& layer, int number, Style style = {})
      : Exchange(comm, layer, Round({}, number, comm.size(), 8), std::move(style)), ep(layer) {}

  void start_dispatch() {
    dispatching = ep.dispatch_start(x.matrix(), ids.matrix(), weights.matrix());
  }
  void finish_dispatch() {
    dispatched = dispatching.finish();
    scribble(x.matrix());
    check_rows();
    answer();
  }
  void start_combine() { combining = ep.combine_start(y, dispatched, out.matrix()); }
  void finish_combine() {
    combining.finish();
    scribble(y);
    check_sums();
  }

  const ExpertParallel& ep;
  PendingDispatch dispatching;
  PendingCombine combining;
};

// Several rounds at once. Each rank finishes them in an order of its own.
void play_several(const Rank& self) {
  constexpr int kOpen = 4;
  const ExpertParallel ep(self.comm, Layer{}.options());
  std::deque<Halves> rounds;
  for (int number = 0; number < kOpen; ++number) {
    rounds.emplace_back(self.comm, ep, number, path(number)).start_dispatch();
  }
  for (int i = 0; i < kOpen; ++i) rounds[(i + self.rank) % kOpen].finish_dispatch();
  for (Halves& round : rounds) round.start_combine();
  for (int i = kOpen; i-- > 0;) rounds[(i + self.rank) % kOpen].finish_combine();
}

// Each task starts a call and defers on it, and the next one finishes it.
void play_in_tasks(const Rank& self) {
  const ExpertParallel ep(self.comm, Layer{}.options());
  std::deque<Halves> rounds;
  const Scheduler scheduler(self.comm);
  tw_task started = scheduler.submit([] {});
  const auto split = [&](tw_task input, auto start, auto finish) {
    // A task that defers would hold the next start back, so one before it starts the call.
    auto pending = std::make_shared<std::function<void()>>();
    started = scheduler.submit(TaskSpec().after(started).after(input), [=] { *pending = start(); });
    const tw_task ended = scheduler.submit(TaskSpec().after(started), [=] { (*pending)(); });
    return scheduler.submit(TaskSpec().after(ended), finish);
  };
  std::vector<tw_task> answered;
  for (int number = 0; number < 3; ++number) {
    Halves* round = &rounds.emplace_back(self.comm, ep, number, path(number));
    const auto start = [=] {
      round->start_dispatch();
      return [=] { round->dispatching.defer(); };
    };
    answered.push_back(split(started, start, [=] { round->finish_dispatch(); }));
  }
  for (int number = 0; number < 3; ++number) {
    Halves* round = &rounds[number];
    const auto start = [=] {
      round->start_combine();
      return [=] { round->combining.defer(); };
    };
    split(answered[number], start, [=] { round->finish_combine(); });
  }
  scheduler.wait();
}

using Started = RankCounts;
FOR_RANK_COUNTS(Started, 1, 2, 3);

TEST_P(Started, CallsMayBeFinishedInAnyOrder) {
  run_ranks(GetParam(), [](Rank& self) {
    for (int i = 0; i < repeats(5, 200); ++i) play_several(self);
  });
}

TEST_P(Started, CallsAreConditionsOfTasks) {
  for (const char* threads : {"1", "3"}) {
    run_ranks(GetParam(), {.environment = {{"TILEWIRE_THREADS", threads}}}, [](Rank& self) {
      for (int i = 0; i < repeats(3, 100); ++i) play_in_tasks(self);
    });
  }
}

TEST(Start, WorksAcrossHosts) {
  run_ranks(5, {.hosts = Hosts::blocks({2, 1, 2})}, [](Rank& self) {
    for (int i = 0; i < repeats(3, 100); ++i) {
      play_several(self);
      play_in_tasks(self);
    }
  });
}

TEST(Start, DoesNotWaitAndTheCallEndsWhileItsCallerIsAway) {
  const auto body = [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    Halves round(self.comm, ep, 0, path(1));
    if (self.rank == 0) round.start_dispatch();
    self.meet();
    if (self.rank == 1) round.dispatch();
    self.meet();
    if (self.rank == 0) {
      round.finish_dispatch();
      round.start_combine();
    }
    self.meet();
    if (self.rank == 1) round.combine();
    self.meet();
    if (self.rank == 0) round.finish_combine();
  };
  run_ranks(2, body);
  run_ranks(2, {.hosts = Hosts::blocks({1, 1})}, body);
}

TEST(Start, ComesBeforeALaterBlockingCall) {
  for (const JobOptions& options : {JobOptions{}, on_sim(0)}) {
    run_ranks(3, options, [](Rank& self) {
      const ExpertParallel ep(self.comm, Layer{}.options());
      for (int number = 0; number < 6; ++number) {
        Halves first(self.comm, ep, number);
        if (self.rank == number % 3) {
          first.dispatch();
        } else {
          first.start_dispatch();
        }
        expect_usable(self.comm, number + 1);
        if (first.dispatching) first.finish_dispatch();
        first.start_combine();
        self.comm.barrier();
        first.check_sums();
        first.finish_combine();
      }
    });
  }
}

TEST(Start, NeedsNeitherItsStructsNorItsHandlesAfterwards) {
  run_ranks(2, [](Rank& self) {
    ExpertParallel ep(self.comm, Layer{}.options());
    Halves round(self.comm, ep, 0);
    round.dispatch();
    if (self.rank == 1) self.meet();
    tw_matrix y = round.y;
    round.combining = ep.combine_start(y, round.dispatched, round.out.matrix());
    y = {};
    round.dispatched = {};
    ep.reset();
    if (self.rank == 0) self.meet();
    round.finish_combine();
  });
}

TEST(Finish, ReportsOneRanksBadCallOnAllAndLaterCallsGoOn) {
  for (const JobOptions& options : {JobOptions{}, on_sim(1)}) {
    run_ranks(3, options, [](Rank& self) {
      const ExpertParallel ep(self.comm, Layer{}.options());
      Halves round(self.comm, ep, 0);
      const tw_comm comm = self.comm.handle();
      const tw_matrix* x = &round.x.matrix();
      const tw_matrix* ids = &round.ids.matrix();
      const bool odd = self.rank == 1;
      std::array<tw_pending, 4> bad{};
      EXPECT_OK(tw_dispatch_start(comm, ep.handle(), odd ? nullptr : x, ids, nullptr, bad.data()));
      EXPECT_OK(tw_dispatch_start(comm, odd ? tw_ep{} : ep.handle(), x, ids, nullptr, &bad[1]));
      EXPECT_OK(odd ? tw_reject_start(comm, TW_OUT_OF_MEMORY, "no room", &bad[2])
                    : tw_dispatch_start(comm, ep.handle(), x, ids, nullptr, &bad[2]));
      const ExpertParallel other(self.comm, Layer{.experts = odd ? 13 : 12}.options());
      EXPECT_OK(tw_dispatch_start(comm, other.handle(), x, ids, nullptr, &bad[3]));
      round.start_dispatch();

      round.finish_dispatch();
      tw_dispatched d{};
      EXPECT_FAILS(tw_dispatch_finish(bad[3], &d), TW_MISMATCH, "rank 1 called", "num_experts=13");
      EXPECT_FAILS(tw_dispatch_finish(bad[2], &d), TW_OUT_OF_MEMORY, "rank 1: no room");
      EXPECT_FAILS(tw_dispatch_finish(bad[1], &d), TW_INVALID_ARGUMENT, "rank 1", "layer (ep)");
      EXPECT_FAILS(tw_dispatch_finish(bad[0], &d), TW_INVALID_ARGUMENT, "rank 1: x is NULL");
      EXPECT_FAILS(tw_dispatch_finish(bad[0], &d), TW_INVALID_ARGUMENT, "stale");
      EXPECT_FAILS(tw_combine_finish({}), TW_INVALID_ARGUMENT, "zero");

      // With no handle to give, the start itself reports.
      if (odd) {
        EXPECT_FAILS(tw_dispatch_start(comm, ep.handle(), x, ids, nullptr, nullptr),
                     TW_INVALID_ARGUMENT, "pending is NULL");
      } else {
        EXPECT_FAILS(round.call_dispatch(), TW_INVALID_ARGUMENT, "rank 1: pending is NULL");
      }
      round.start_combine();
      round.finish_combine();
    });
  }
}

TEST(Finish, ThatDropsTheResultLeavesNoMemoryInUse) {
  run_ranks(2, [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    Halves round(self.comm, ep, 0);
    const uint64_t before = self.comm.info().used_bytes;
    round.start_dispatch();
    round.dispatching.reset();
    round.start_dispatch();
    EXPECT_FAILS(tw_combine_finish(round.dispatching.handle()), TW_INVALID_ARGUMENT, "no combine");
    EXPECT_EQ(self.comm.info().used_bytes, before);
    expect_usable(self.comm);
  });
}

TEST(Finish, ReportsATimeoutOrALostPeer) {
  for (const bool dies : {false, true}) {
    run_ranks(2, {.timeout = dies ? 60s : 500ms}, [&](Rank& self) {
      const ExpertParallel ep(self.comm, Layer{}.options());
      Halves first(self.comm, ep, 0);
      Halves second(self.comm, ep, 1);
      if (self.rank == 0) {
        first.start_dispatch();
        second.start_dispatch();
      }
      self.meet();
      if (self.rank == 1 && dies) die();
      if (self.rank == 0) {
        const tw_status status = dies ? TW_PEER_LOST : TW_TIMEOUT;
        EXPECT_FAILS(second.finish_dispatch(), status, "rank 1");
        EXPECT_FAILS(first.finish_dispatch(), status, "rank 1");
        EXPECT_EQ(tw_last_error_rank(), dies ? 1 : -1);
      }
      if (!dies) self.meet();
    });
  }
}

std::atomic<bool> signalled;

TEST(Finish, AnswersAnInterruptThatOnlyTheCallersThreadAsksFor) {
  for (const char* device : {"cpu", "sim"}) {
    run_ranks(2, {.join = false}, [&](Rank& self) {
      auto options = sized<tw_init_options>();
      options.rank = self.rank;
      options.size = self.size;
      options.id = self.ids.data();
      options.device = device;
      options.interrupted = [](void* /*context*/) {
        EXPECT_EQ(gettid(), getpid());
        return signalled ? 1 : 0;
      };
      const Comm comm = init(options);
      const ExpertParallel ep(comm, Layer{}.options());
      Halves first(comm, ep, 0);
      Halves second(comm, ep, 1);
      self.meet();
      if (self.rank == 0) {
        first.start_dispatch();
        second.start_dispatch();
        std::this_thread::sleep_for(120ms);  // Twice as long as a sleeper goes without asking.
        std::signal(SIGALRM, [](int) { signalled = true; });
        ualarm(50'000, 0);
        const auto start = Clock::now();
        EXPECT_FAILS(second.finish_dispatch(), TW_INTERRUPTED);
        EXPECT_LT(ms_since(start), 50 + allowance_ms(200));
        EXPECT_FAILS(first.finish_dispatch(), TW_ABORTED, "interrupted");
      }
      self.meet();
      EXPECT_FAILS(comm.barrier(), TW_ABORTED, "interrupted");
    });
  }
}

TEST(Close, EndsStartedCallsAndLeavesTheirMemoryAlone) {
  for (int trial = 0; trial < repeats(12, 200); ++trial) {
    JobOptions options = trial % 6 == 5 ? on_sim(trial) : JobOptions{};
    if (trial % 3 == 1) options.hosts = Hosts::blocks({1, 1});
    run_ranks(2, options, [&](Rank& self) {
      const Layer layer{.hidden = 2048};
      const ExpertParallel ep(self.comm, layer.options());
      const Exchange round(self.comm, ep, Round(layer, 0, 2, 64));
      const size_t bytes = round.x.bytes().size();
      const Mapping memory(bytes, MAP_PRIVATE);
      tw_matrix x = round.x.matrix();
      x.data = memory.data();
      std::vector<PendingDispatch> calls;
      self.meet();
      // Rank 0 has one call more, so that one cannot end well.
      for (int i = self.rank; i < 40; ++i)
        calls.push_back(ep.dispatch_start(x, round.ids.matrix()));
      if (self.rank == 0) {
        std::this_thread::sleep_for(noise(trial) % 2000 * 1us);
        self.comm.close();
        must(mprotect(memory.data(), bytes, PROT_NONE), "mprotect");
        EXPECT_FAILS(calls.back().finish(), TW_ABORTED, "closed");
      }
      for (PendingDispatch& call : calls) {
        if (!call) continue;
        const tw_status status = STATUS_OF(call.finish());
        EXPECT_TRUE(status == TW_OK || status == (self.rank == 0 ? TW_ABORTED : TW_PEER_LOST))
            << tw_last_error();
      }
    });
  }
}

TEST(Close, KeepsTheResultOfACallThatHasEnded) {
  run_ranks(2, [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    Halves round(self.comm, ep, 0, path(1));
    round.start_dispatch();
    self.comm.barrier();
    self.comm.close();
    round.finish_dispatch();
  });
}

TEST(Start, BelongsToTheParentAfterAFork) {
  run_ranks(2, [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    Halves round(self.comm, ep, 0);
    if (self.rank == 1) self.meet();
    round.start_dispatch();
    if (self.rank == 0) {
      const pid_t child = must(fork(), "fork");
      if (child == 0) {
        const bool refused = STATUS_OF(round.dispatching.finish()) == TW_INVALID_ARGUMENT;
        _exit(refused && tw_close(self.comm.handle()) == TW_OK ? 0 : 1);
      }
      int status = -1;
      must(waitpid(child, &status, 0), "waitpid");
      EXPECT_EQ(status, 0);
      self.meet();
    }
    round.finish_dispatch();
  });
}

TEST(Start, AllocatesNothingInTheSteadyStateAndCostsNothingWhenIdle) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer has its own allocator and threads";
  run_ranks(2, [](Rank& self) {
    const ExpertParallel ep(self.comm, Layer{}.options());
    Halves round(self.comm, ep, 0);
    round.dispatch();
    const auto play = [&](int rounds) {
      for (int i = 0; i < rounds; ++i) {
        round.start_dispatch();
        round.start_combine();
        if (i % 2 == 0) std::this_thread::sleep_for(200us);
        round.combining.finish();
        std::ignore = round.dispatching.finish();
      }
    };
    play(40);
    const uint64_t before = allocations();
    play(100);
    EXPECT_EQ(allocations(), before);

    const double busy_ms = cpu_ms();
    std::this_thread::sleep_for(200ms);
    EXPECT_LT(cpu_ms() - busy_ms, 10);
  });
}

using Traces = std::array<uint64_t, 3>;

Traces traces(int seed, std::chrono::milliseconds lag) {
  const Shared<Traces> result;
  run_ranks(3, on_sim(seed), [&](Rank& self) {
    std::this_thread::sleep_for(lag * self.rank);
    play_several(self);
    play_in_tasks(self);
    self.comm.barrier();
    const tw_sim_info info = self.comm.sim_info();
    EXPECT_TRUE(info.replays);
    result->at(self.rank) = info.trace;
  });
  return *result;
}

TEST(StartOnSim, ASeedStillReplaysTheRun) {
  for (int seed = 0; seed < repeats(4, 40); ++seed) {
    EXPECT_EQ(traces(seed, 0ms), traces(seed, 10ms)) << "seed " << seed;
  }
}

TEST(StartOnSim, GoesOnDuringAnotherWaitThatNeedsIt) {
  for (int seed = 0; seed < 3; ++seed) {
    run_ranks(2, on_sim(seed), [](Rank& self) {
      const ExpertParallel ep(self.comm, Layer{}.options());
      const Window window = self.comm.window(8);
      Halves round(self.comm, ep, 0);
      if (self.rank == 0) {
        round.start_dispatch();
        window.wait(1, 1);
        round.finish_dispatch();
      } else {
        round.dispatch();
        window.signal(0);
      }
      round.combine();
    });
  }
}

}  // namespace
}  // namespace tilewire::test
