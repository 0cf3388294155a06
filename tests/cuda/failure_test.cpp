// A kernel that waits for an absent rank ends, breaks the communicator, and leaves the GPU usable.
#include <fmt/format.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "cuda/exchange.hpp"

namespace tilewire::test {
namespace {

using GpuFailure = OnGpu;

// Rank 0 makes a call, and rank 1 stays away.
struct Wait {
  int64_t max_tokens;
  bool in_combine;
};

constexpr std::initializer_list<Wait> kWaits{{0, false}, {0, true}, {32, false}, {32, true}};
// Each kind of layer and each call, for what takes long.
constexpr std::initializer_list<Wait> kFewWaits{{0, true}, {32, false}};

// Time enough for the kernel to be running.
constexpr auto kPause = 100ms;

// Brings both ranks, on a new communicator, to the point where the call of `wait` comes next.
class Scene {
 public:
  Scene(Rank& self, const tw_unique_id& id, Wait wait, const GpuOptions& options = {})
      : gpu(self, join_on_gpu(self, id, options)),
        in_combine_(wait.in_combine),
        layer_{.max_tokens = wait.max_tokens},
        ep_(gpu.comm, layer_.options()),
        exchange_(gpu, ep_, Round(layer_, 0, self.size), path(3)),
        trace_(__FILE__, __LINE__,
               fmt::format("{}, max_tokens {}", wait.in_combine ? "combine" : "dispatch",
                           wait.max_tokens)) {
    if (in_combine_) exchange_.dispatch();
    self.meet();
  }

  // Returns once the call has ended on the GPU.
  tw_status call() {
    return outcome(
        gpu, [&] { in_combine_ ? exchange_.enqueue_combine() : exchange_.enqueue_dispatch(); });
  }

  // No kernel is left, later calls fail, and what was delivered is still there.
  void expect_broken(tw_status status) {
    const auto start = Clock::now();
    gpu.wait();
    EXPECT_LT(ms_since(start), allowance_ms(100)) << "the kernel outlived its call";
    EXPECT_FAILS(gpu.comm.check(), status);
    EXPECT_FAILS(call(), status);
    if (in_combine_) exchange_.check_rows();
  }

  void finish() {
    exchange_.check_rows();
    in_combine_ ? exchange_.check_sums() : exchange_.combine();
  }

  Gpu gpu;

 private:
  bool in_combine_;
  Layer layer_;
  ExpertParallel ep_;
  GpuExchange exchange_;
  testing::ScopedTrace trace_;
};

// A job that plays `body` on a scene for each of `waits`, and then uses its first communicator.
GpuBody on_scenes(const std::vector<Wait>& waits, const GpuOptions& options,
                  const std::function<void(Scene&)>& body) {
  return [=, ids = unique_ids(waits.size())](Gpu& gpu) {
    expect_usable(gpu);  // The driver loads the kernels outside any short deadline.
    for (size_t index = 0; index < waits.size(); ++index) {
      gpu.meet();
      Scene scene(gpu.self, ids[index], waits[index], options);
      body(scene);
      gpu.meet();
    }
    expect_usable(gpu);
  };
}

std::jthread after(std::chrono::milliseconds pause, std::function<void()> action) {
  return std::jthread([pause, action = std::move(action)] {
    std::this_thread::sleep_for(pause);
    action();
  });
}

void time_out(Scene& scene) {
  if (scene.gpu.rank == 0) {
    const auto start = Clock::now();
    EXPECT_FAILS(scene.call(), TW_TIMEOUT, "rank 1");
    EXPECT_GT(ms_since(start), 900);
    EXPECT_LT(ms_since(start), 1000 + allowance_ms(200));
  }
  scene.gpu.meet();
  scene.expect_broken(TW_TIMEOUT);
}

TEST_F(GpuFailure, AWaitForAProcessTimesOutAndNamesIt) {
  run_processes(2, on_scenes(full() ? kWaits : kFewWaits, {.timeout = 1s}, time_out));
}

TEST_F(GpuFailure, AWaitForAThreadTimesOutAndNamesIt) {
  run_threads({2}, on_scenes(full() ? kWaits : kFewWaits, {.timeout = 1s}, time_out));
}

TEST_F(GpuFailure, AnAbortOnEitherRankEndsAWait) {
  const auto aborted_by = [](int aborter) {
    return on_scenes(kFewWaits, {}, [=](Scene& scene) {
      const auto start = Clock::now();
      std::jthread other;
      if (scene.gpu.rank == aborter) other = after(kPause, [&] { scene.gpu.comm.abort(); });
      if (scene.gpu.rank == 0) {
        EXPECT_FAILS(scene.call(), TW_ABORTED, fmt::format("rank {}", aborter));
        EXPECT_LT(ms_since(start), kPause.count() + allowance_ms(200));
      }
      scene.gpu.meet();
      scene.expect_broken(TW_ABORTED);
    });
  };
  const GpuBody by_either = [bodies = std::array{aborted_by(0), aborted_by(1)}](Gpu& gpu) {
    for (const GpuBody& body : bodies) body(gpu);
  };
  run_processes(2, by_either);
  run_threads({2}, by_either);
}

std::atomic<bool> signalled;

TEST_F(GpuFailure, AnInterruptEndsAWait) {
  const GpuOptions options{.interrupted = [](void*) { return signalled.exchange(false) ? 1 : 0; }};
  run_processes(2, on_scenes(kWaits, options, [](Scene& scene) {
                  if (scene.gpu.rank == 0) {
                    std::signal(SIGINT, [](int) { signalled = true; });
                    const auto start = Clock::now();
                    const std::jthread other = after(kPause, [] { kill(getpid(), SIGINT); });
                    EXPECT_FAILS(scene.call(), TW_INTERRUPTED);
                    EXPECT_LT(ms_since(start), kPause.count() + allowance_ms(200));
                  }
                  scene.gpu.meet();
                  scene.expect_broken(TW_ABORTED);
                }));
}

void expect_loss_noticed(Scene& scene) {
  const auto start = Clock::now();
  EXPECT_FAILS(scene.call(), TW_PEER_LOST, "rank 1");
  EXPECT_EQ(tw_last_error_rank(), 1);
  // The system tears down a process's context before it closes the sockets.
  EXPECT_LT(ms_since(start), kPause.count() + 1000 + allowance_ms(100));
  scene.expect_broken(TW_PEER_LOST);
}

TEST_F(GpuFailure, APeerThatLeavesEndsAWait) {
  run_processes(2, on_scenes(kWaits, {}, [](Scene& scene) {
                  if (scene.gpu.rank == 0) {
                    expect_loss_noticed(scene);
                  } else {
                    std::this_thread::sleep_for(kPause);
                    scene.gpu.comm.close();
                  }
                }));
}

TEST_F(GpuFailure, APeerThatDiesEndsAWait) {
  for (const Wait wait : full() ? kWaits : kFewWaits) {
    run_processes(2, [&](Gpu& gpu) {
      Scene scene(gpu.self, gpu.self.ids[1], wait);
      if (gpu.rank == 1) {
        std::this_thread::sleep_for(kPause);
        die();
      }
      expect_loss_noticed(scene);

      Gpu alone(gpu.self, join_on_gpu({.size = 1}, gpu.self.ids[2]));
      expect_usable(alone);
    });
  }
}

TEST_F(GpuFailure, AStoppedPeerIsNotLost) {
  const Shared<std::atomic<pid_t>> sleeper;
  const auto stop = [&](Scene& scene) {
    if (scene.gpu.rank == 1) *sleeper = getpid();
    scene.gpu.meet();
    std::jthread waker;
    if (scene.gpu.rank == 0) {
      waker = after(full() ? 15s : 1s, [&] { kill(*sleeper, SIGCONT); });
    } else {
      kill(getpid(), SIGSTOP);
    }
    throw_if_failed(scene.call());
    scene.finish();
  };
  run_processes(2, on_scenes(kFewWaits, {}, stop));
}

}  // namespace
}  // namespace tilewire::test
