// Ranks on other hosts that leave, stop, die or fall silent.
#include <fmt/format.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <thread>

#include "hosts/common.hpp"
#include "sim/script.hpp"
#include "tilewire/kernels/queue_pair.hpp"

namespace tilewire::test {
namespace {

void stop(pid_t process) {
  must(kill(process, SIGSTOP), "kill");
  const std::string tasks = fmt::format("/proc/{}/task/", process);
  for (const std::string& task : list_directory(tasks)) {
    await([&] { return contains(read_file(tasks + task + "/stat"), ") T "); });
  }
}

TEST(FarKill, IsNamedOnEverySurvivorEvenIfAChildLivesOn) {
  const Hosts hosts = Hosts::blocks({2, 1, 2});
  for (const int victim : {0, 2}) {
    const Shared<std::atomic<int>> ready;
    const Shared<std::atomic<Clock::time_point>> killed;
    const Flag over;
    Job job(hosts.ranks(), {.hosts = hosts}, [&](Rank& self) {
      const Window window = self.comm.window(kMiB);
      const std::vector<char> block(kMiB);
      if (self.rank == victim && fork() == 0) {  // It keeps UCX's sockets open.
        alarm(60);
        await(over);
        _exit(0);
      }
      ++*ready;
      const auto work = [&] {
        for (int round = 0;; ++round) {
          window.put(round % self.size, 0, block.data(), block.size());
          expect_usable(self.comm, round);
        }
      };
      EXPECT_FAILS(work(), TW_PEER_LOST, fmt::format("rank {} is lost", victim));
      EXPECT_EQ(tw_last_error_rank(), victim);
      EXPECT_LT(ms_since(*killed), allowance_ms(1000));
    });
    job.await([&] { return *ready == hosts.ranks(); });
    std::this_thread::sleep_for(30ms);
    *killed = Clock::now();
    job.kill(victim);
    EXPECT_EQ(job.failures(), "");
    *over = true;
  }
}

TEST(FarStop, IsNoDeathAndOnlyHoldsUpWhatGoesToThatRank) {
  const Shared<std::atomic<pid_t>> sleeper;
  const Flag resumed;
  run_on(Hosts::blocks({1, 1, 1}), {.join = false}, [&](Rank& self) {
    if (self.rank == 1) *sleeper = getpid();
    self.meet();
    const Comm comm = init(self.ids[0], self.rank, self.size, self.rank == 0 ? 700ms : 60s);
    constexpr size_t kBytes = 64 * kMiB;
    const Window window = comm.window(kBytes);
    fill_pattern(window.data(), self.rank, kKiB);
    comm.barrier();
    self.meet();
    if (self.rank == 0) {
      stop(*sleeper);
      std::vector<char> block(kBytes);
      std::vector<char> unread(kKiB);
      EXPECT_FAILS(window.get(1, 0, unread.data(), kKiB), TW_TIMEOUT, "rank 1");
      EXPECT_FAILS(window.put(1, 0, block.data(), kBytes), TW_TIMEOUT, "rank 1");
      window.put(2, kKiB, block.data(), 4 * kMiB);
      window.get(2, 0, block.data(), kKiB);
      EXPECT_TRUE(has_pattern(block.data(), 2, kKiB));
      if (full()) std::this_thread::sleep_for(25s);  // longer than any keepalive takes
      comm.check();
      kill(*sleeper, SIGCONT);
      window.get(1, 0, block.data(), 1);
      EXPECT_EQ(unread, std::vector<char>(kKiB)) << "a late answer was written";
      *resumed = true;
    }
    await(resumed);
    self.meet();
    comm.barrier();
  });
}

TEST(FarStop, DelaysACloseOnlyUntilAnInterruptAndThePeerLearnsWhatItMissed) {
  const Shared<std::atomic<pid_t>> sleeper;
  const Flag closed;
  run_on(two_hosts(), {.join = false}, [&](Rank& self) {
    if (self.rank == 1) *sleeper = getpid();
    bool interrupted = false;
    auto options = sized<tw_init_options>();
    options.id = self.ids.data();
    options.rank = self.rank;
    options.size = self.size;
    options.interrupted = [](void* flag) -> int { return *static_cast<bool*>(flag); };
    options.interrupted_context = &interrupted;
    Comm comm = init(options);
    const Window window = comm.window(kMiB);
    self.meet();
    if (self.rank == 1) {
      await(closed);
      EXPECT_FAILS(window.wait(0, 1), TW_ABORTED, "rank 0 was interrupted");
      return;
    }
    stop(*sleeper);
    interrupted = true;
    window.put(1, 0, "x", 1);
    const auto start = Clock::now();
    comm.close();
    EXPECT_LT(ms_since(start), allowance_ms(200));
    kill(*sleeper, SIGCONT);
    *closed = true;
  });
}

// Its data is still on a slow link when it closes, or exits with the communicator open.
TEST(FarLeaving, RightAfterOnesPartLosesNothing) {
  Hosts hosts = two_hosts();
  hosts.mbit_per_s = 200;
  for (const bool closes : {true, false}) {
    run_on(hosts, [&](Rank& self) {
      constexpr size_t kBytes = 6 * kMiB;
      const Window window = self.comm.window(kBytes);
      if (self.rank == 0) {
        window.put_signal(1, 0, pattern(3, kBytes).data(), kBytes);
        if (!closes) std::exit(0);  // NOLINT(concurrency-mt-unsafe): that is the test
        return;
      }
      window.wait(0, 1);
      EXPECT_TRUE(has_pattern(window.data(), 3, kBytes));
      EXPECT_FAILS(window.wait(0, 2), TW_PEER_LOST, closes ? "closed" : "ended");
    });
  }
}

TEST(FarLeaving, LeavesNothingToGetButTakesPutsWithoutComplaint) {
  run_on(two_hosts(), [](Rank& self) {
    const Window window = self.comm.window(8 * kMiB);
    if (self.rank == 0) self.comm.close();
    self.meet();
    if (self.rank == 0) return;
    std::vector<char> block(8 * kMiB);
    window.put_signal(0, 0, block.data(), block.size());
    EXPECT_FAILS(window.get(0, 0, block.data(), 1), TW_PEER_LOST, "rank 0", "closed");
  });
}

TEST(FarAbort, EndsAllWritesToTheRankThatAborted) {
  run_on(two_hosts(), [](Rank& self) {
    constexpr size_t kBytes = 4 * kMiB;
    const Window window = self.comm.window(kBytes);
    if (self.rank == 1) {
      std::vector<char> block(kBytes);
      const auto flood = [&] {
        for (char fill = 1;; ++fill) {
          std::ranges::fill(block, fill);
          window.put_signal(0, 0, block.data(), kBytes);
        }
      };
      EXPECT_FAILS(flood(), TW_ABORTED, "rank 0 aborted");
    } else {
      window.wait(1, 3);
      self.comm.abort();
    }
    const std::span own(window.data<char>(), kBytes);
    const std::vector then(own.begin(), own.end());
    self.meet();
    EXPECT_TRUE(std::ranges::equal(own, then));
  });
}

// Both ways at once, so that a rank finds a broken connection by writing as well as by reading.
void flood(const Comm& comm, const Window& window) {
  static const std::vector<char> kBlock(4 * kMiB);
  for (;;) {
    window.put_signal((comm.rank() + 1) % comm.size(), 0, kBlock.data(), kBlock.size());
    comm.check();
  }
}

TEST(FarAbort, AmidTrafficBothWaysCrashesNobody) {
  run_on(two_hosts(), {.join = false}, [](Rank& self) {
    for (int trial = 0; trial < repeats(20, 300); ++trial) {
      const Comm comm = self.join_another();
      const Window window = comm.window(4 * kMiB);
      self.meet();
      std::jthread aborter([&] {
        std::this_thread::sleep_for(noise(trial) % 3000 * 1us);
        if (self.rank == trial % 2) comm.abort();
      });
      EXPECT_FAILS(flood(comm, window), TW_ABORTED);
    }
  });
}

TEST(FarAbort, DoesNotWaitForAStoppedPeerThatThenSurvivesHalfAMessage) {
  const Shared<std::atomic<pid_t>> sleeper;
  run_on(two_hosts(), {.join = false}, [&](Rank& self) {
    if (self.rank == 1) *sleeper = getpid();
    for (int trial = 0; trial < repeats(3, 100); ++trial) {
      const Comm comm = self.join_another();
      const Window window = comm.window(4 * kMiB);
      self.meet();
      if (self.rank == 1) {
        EXPECT_FAILS(window.wait(0, UINT32_MAX), TW_ABORTED, "rank 0 aborted");
        continue;
      }
      stop(*sleeper);
      std::jthread aborter([&] {
        std::this_thread::sleep_for(30ms);
        comm.abort();
        kill(*sleeper, SIGCONT);
      });
      EXPECT_FAILS(flood(comm, window), TW_ABORTED);
    }
  });
}

// The victim dies a moment after its UCX has started: while it joins, or in its first traffic.
TEST(FarKill, AtAnyMomentAroundJoiningCrashesNoSurvivor) {
  for (int trial = 0; trial < repeats(12, 300); ++trial) {
    const Hosts hosts = trial % 2 == 0 ? two_hosts() : Hosts::blocks({1, 1, 1});
    run_on(hosts, {.join = false}, [&](Rank& self) {
      if (self.rank == trial / 2 % self.size) {
        std::thread([=] {
          const auto is_ucx = [](const std::string& task) {
            std::string name;  // A stream would throw if the thread ended meanwhile.
            std::getline(std::ifstream(fmt::format("/proc/self/task/{}/comm", task)), name);
            return name == "tilewire-net";
          };
          while (std::ranges::none_of(list_directory("/proc/self/task"), is_ucx)) {
            std::this_thread::yield();
          }
          std::this_thread::sleep_for(noise(trial) % (8 << trial % 11) * 1us);
          die();
        }).detach();
      }
      const auto work = [&] {
        const Comm comm = init(self.ids[0], self.rank, self.size, 60s);
        flood(comm, comm.window(4 * kMiB));
      };
      EXPECT_FAILS(work(), TW_PEER_LOST);
    });
  }
}

TEST(FarFault, OfADataConnectionAloneFailsEveryRank) {
  run_on(Hosts::blocks({1, 1, 1}), [](Rank& self) {
    self.meet();
    if (self.rank == 0) {  // The lifelines are the connections that probe after 4 s.
      for (const std::string& name : list_directory("/proc/self/fd")) {
        const int fd = std::stoi(name);
        int idle = 4;
        socklen_t length = sizeof(idle);
        getsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &idle, &length);
        sockaddr_storage peer{};
        length = sizeof(peer);
        if (idle != 4 && getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &length) == 0) {
          shutdown(fd, SHUT_RDWR);
        }
      }
    }
    self.meet();
    const auto start = Clock::now();
    EXPECT_FAILS(self.comm.barrier(), TW_PEER_LOST);
    EXPECT_LT(ms_since(start), 30'000);
  });
}

TEST(FarFault, AWriteToAPeersOwnControlWordsIsRefused) {
  run_on(two_hosts(), [](Rank& self) {
    const Window window = self.comm.window(0);
    kernels::QueuePair queue(self.comm.queue_pairs(), 0);
    const auto stray = [&](auto& core, KernelWindow& /*part*/) {
      if (self.rank == 0 && queue.posted() == 0) {
        EXPECT_TRUE(queue.post(core, {1, 0, nullptr, 0, /*word=*/0, /*value=*/1}));
        queue.ring(core);
      }
      return Step::kBlocked;
    };
    EXPECT_FAILS(run_script(self.comm, window, stray), TW_PEER_LOST,
                 self.rank == 1 ? "out of bounds" : "rank 0");
  });
}

TEST(SilentHost, IsFoundByKeepalive) {
  if (!full() || !has_namespaces()) GTEST_SKIP() << "takes 10 s, and needs network namespaces";
  const Hosts hosts = Hosts::blocks({2, 1});
  const Shared<std::atomic<int>> ready;
  const Flag unplugged;
  Job job(hosts.ranks(), {.hosts = hosts}, [&](Rank& self) {
    ++*ready;
    await(unplugged);
    const auto start = Clock::now();
    EXPECT_FAILS(self.comm.barrier(), TW_PEER_LOST, "cannot be reached");
    EXPECT_EQ(tw_last_error_rank() == 2, self.rank != 2);
    EXPECT_LT(ms_since(start), allowance_ms(15'000));
  });
  job.await([&] { return *ready == hosts.ranks(); });
  job.cluster().unplug(1);
  *unplugged = true;
  EXPECT_EQ(job.failures(), "");
}

}  // namespace
}  // namespace tilewire::test
