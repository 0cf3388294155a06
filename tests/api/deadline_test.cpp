// Every kind of wait ends when a rank is absent: by its deadline, an interrupt, or a break.
#include <unistd.h>

#include <csignal>
#include <optional>
#include <thread>

#include "support/support.hpp"

namespace tilewire::test {
namespace {

enum class Wait { kInit, kBarrier, kSplit, kWindow, kSignal, kDispatch, kCombine, kPartialSums };

// Brings all ranks to the point where the call of `wait` comes next.
class Scene {
 public:
  Scene(Rank& self, Wait wait, tw_init_options options) : wait_(wait), options_(options) {
    options_.id = self.ids.data();
    options_.rank = self.rank;
    options_.size = self.size;
    self.meet();
    if (wait == Wait::kInit) return;
    comm = init(options_);
    window_ = comm.window(8);
    ep_.emplace(comm, Layer{}.options());
    exchange_.emplace(comm, *ep_, Round({}, 0, self.size),
                      path(wait == Wait::kPartialSums ? 1 : 0));
    if (wait > Wait::kDispatch) exchange_->dispatch();
    self.meet();
  }

  void call() {
    switch (wait_) {
      case Wait::kInit:
        comm = init(options_);
        break;
      case Wait::kBarrier:
        comm.barrier();
        break;
      case Wait::kSplit:
        std::ignore = comm.split(0);
        break;
      case Wait::kWindow:
        std::ignore = comm.window(8);
        break;
      case Wait::kSignal:
        window_.wait(kAbsent, 1);
        break;
      case Wait::kDispatch:
        exchange_->call_dispatch();
        break;
      case Wait::kCombine:
      case Wait::kPartialSums:
        exchange_->call_combine();
        break;
    }
  }

  static constexpr int kAbsent = 2;
  Comm comm;

 private:
  Wait wait_;
  tw_init_options options_;
  Window window_;
  std::optional<ExpertParallel> ep_;
  std::optional<Exchange> exchange_;
};

tw_init_options with_timeout(std::chrono::milliseconds timeout) {
  auto options = sized<tw_init_options>();
  options.timeout_ms = timeout.count();
  return options;
}

std::string name_of(const testing::TestParamInfo<Wait>& wait) {
  return std::array{"Init",   "Barrier",  "Split",   "Window",
                    "Signal", "Dispatch", "Combine", "PartialSums"}[static_cast<int>(wait.param)];
}

constexpr Wait kWaits[] = {Wait::kInit,   Wait::kBarrier,  Wait::kSplit,   Wait::kWindow,
                           Wait::kSignal, Wait::kDispatch, Wait::kCombine, Wait::kPartialSums};

using AnyWait = testing::TestWithParam<Wait>;
INSTANTIATE_TEST_SUITE_P(Calls, AnyWait, testing::ValuesIn(kWaits), name_of);

using JoinedWait = testing::TestWithParam<Wait>;
INSTANTIATE_TEST_SUITE_P(Calls, JoinedWait, testing::ValuesIn(kWaits + 1, std::end(kWaits)),
                         name_of);

TEST_P(AnyWait, TimesOutAndNamesTheAbsentRank) {
  run_ranks(3, {.join = false}, [](Rank& self) {
    Scene scene(self, GetParam(), with_timeout(1s));
    const auto start = Clock::now();
    if (self.rank != Scene::kAbsent) {
      EXPECT_FAILS(scene.call(), TW_TIMEOUT, "rank 2");
      // The peer's deadline, which may end this call, can have begun a little earlier.
      EXPECT_GT(ms_since(start), 500);
      EXPECT_LT(ms_since(start), 1000 + allowance_ms(200));
    }
    self.meet();
    if (GetParam() == Wait::kSignal) {
      expect_usable(scene.comm);
    } else if (scene.comm) {
      EXPECT_FAILS(scene.comm.check(), TW_TIMEOUT);
      EXPECT_FAILS(scene.comm.barrier(), TW_TIMEOUT);
    }
  });
}

std::atomic<bool> signalled;

TEST_P(AnyWait, EndsOnAnInterrupt) {
  run_ranks(3, {.join = false}, [](Rank& self) {
    tw_init_options options = with_timeout(60s);
    options.interrupted_context = &signalled;
    options.interrupted = [](void* flag) { return *static_cast<std::atomic<bool>*>(flag) ? 1 : 0; };
    Scene scene(self, GetParam(), options);
    const auto start = Clock::now();
    if (self.rank == 0) {
      std::signal(SIGALRM, [](int) { signalled = true; });
      ualarm(100'000, 0);
      EXPECT_FAILS(scene.call(), TW_INTERRUPTED);
    } else if (self.rank == 1 && scene.comm) {
      EXPECT_FAILS(scene.call(), TW_ABORTED, "rank 0");
    }
    EXPECT_LT(ms_since(start), 100 + allowance_ms(200));
    self.meet();
  });
}

// Rank 0 does `action` on another thread while ranks 0 and 1 wait.
void expect_waits_end(Wait wait, tw_status (*action)(tw_comm), tw_status on_peer) {
  run_ranks(3, {.join = false}, [&](Rank& self) {
    Scene scene(self, wait, with_timeout(60s));
    const auto start = Clock::now();
    if (self.rank == 0) {
      const std::jthread other([&, handle = scene.comm.handle()] {
        std::this_thread::sleep_for(200ms);
        EXPECT_OK(action(handle));
      });
      EXPECT_FAILS(scene.call(), TW_ABORTED);
    } else if (self.rank == 1 && on_peer != TW_OK) {
      EXPECT_FAILS(scene.call(), on_peer, "rank 0");
    }
    EXPECT_LT(ms_since(start), 200 + allowance_ms(200));
    self.meet();
  });
}

TEST_P(JoinedWait, EndsOnAnAbortFromAnotherThread) {
  expect_waits_end(GetParam(), tw_abort, TW_ABORTED);
}

TEST_P(JoinedWait, EndsOnACloseFromAnotherThread) { expect_waits_end(GetParam(), tw_close, TW_OK); }

TEST_P(JoinedWait, EndsWhenTheAbsentRankDiesOrLeaves) {
  for (const bool dies : {true, false}) {
    run_ranks(3, {.join = false}, [&](Rank& self) {
      Scene scene(self, GetParam(), with_timeout(60s));
      const auto start = Clock::now();
      if (self.rank == Scene::kAbsent) {
        std::this_thread::sleep_for(20ms);
        if (dies) die();
        return;
      }
      EXPECT_FAILS(scene.call(), TW_PEER_LOST, "rank 2");
      EXPECT_EQ(tw_last_error_rank(), 2);
      EXPECT_LT(ms_since(start), 20 + allowance_ms(100));
      EXPECT_FAILS(scene.comm.check(), TW_PEER_LOST, "rank 2");
    });
  }
}

TEST(Deadline, OfInitHoldsWithoutRankZero) {
  run_ranks(2, {.join = false}, [](Rank& self) {
    EXPECT_FAILS(init(self.ids[0], self.rank + 1, 3, 200ms), TW_TIMEOUT, "rank 0");
  });
}

TEST(Close, WaitsForNoOne) {
  run_ranks(3, [](Rank& self) {
    expect_usable(self.comm);
    const auto start = Clock::now();
    if (self.rank == 0) self.comm.close();
    EXPECT_LT(ms_since(start), allowance_ms(200));
    self.meet();
  });
}

}  // namespace
}  // namespace tilewire::test
