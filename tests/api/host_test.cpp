// Hosts that are tight or crowded, and what a job leaves on them.
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <sstream>
#include <thread>

#include "support/support.hpp"

namespace tilewire::test {
namespace {

// A round in which each of three ranks receives about 64 MiB in the full form.
void expect_large_round_correct(const Comm& comm) {
  const Layer layer{.hidden = 4096, .top_k = 4, .dtype = TW_FLOAT32};
  expect_correct(comm, Round(layer, 0, comm.size(), repeats(128, 1024)), path(3));
}

// Covers `directory` with an empty file system of 1 MiB, for this process alone.
bool cover(const char* directory) {
  return unshare(CLONE_NEWNS) == 0 &&
         mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
         mount("tmpfs", directory, "tmpfs", 0, "size=1M") == 0;
}

TEST(Confinement, DevShmMayBeTinyOrAbsent) {
  if (!is_possible([] { return cover("/dev"); })) GTEST_SKIP() << "needs a mount namespace";
  for (const char* directory : {"/dev/shm", "/dev"}) {
    run_ranks(3, {.join = false}, [&](Rank& self) {
      ASSERT_TRUE(cover(directory));
      expect_large_round_correct(self.join_another());
    });
  }
}

// Makes the calls that reach into another process fail, as many containers do.
bool deny_reaching_in() {
  sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                         BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_ptrace, 4, 0),
                         BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_process_vm_readv, 3, 0),
                         BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_process_vm_writev, 2, 0),
                         BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_pidfd_getfd, 1, 0),
                         BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
                         BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM)};
  const sock_fprog program{std::size(rules), rules};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

TEST(Confinement, PtraceAndItsKinMayBeDenied) {
  if (!is_possible(deny_reaching_in)) GTEST_SKIP() << "needs seccomp";
  run_ranks(3, {.join = false}, [](Rank& self) {
    ASSERT_TRUE(deny_reaching_in());
    expect_large_round_correct(self.join_another());
    die();  // The leak checker needs ptrace.
  });
}

// Lowers a soft limit while it lives.
class Limit {
 public:
  Limit(int resource, rlim_t value) : resource_(resource) {
    must(getrlimit(resource, &before_), "getrlimit");
    const rlimit lower{value, before_.rlim_max};
    must(setrlimit(resource, &lower), "setrlimit");
  }
  Limit(const Limit&) = delete;
  Limit& operator=(const Limit&) = delete;
  ~Limit() { setrlimit(resource_, &before_); }

 private:
  int resource_;
  rlimit before_{};
};

// One rank has `room` more of `resource` than it `uses`. Joining and then making a window of 64 MiB
// works on all ranks, or fails on all, with the cause on that rank. Returns whether it works.
bool works_with(int resource, size_t (*uses)(), size_t room, int tight_rank) {
  const Shared<std::atomic<int>> successes;
  run_ranks(3, {.join = false}, [&](Rank& self) {
    std::optional<Limit> limit;
    if (self.rank == tight_rank) limit.emplace(resource, uses() + room);
    const auto work = [&] {
      const Comm comm = init(self.ids[0], self.rank, self.size, 1s);
      const Window window = comm.window(64 * kMiB);
      for (int peer = 0; peer < self.size; ++peer) window.put(peer, 64 * kMiB - 1, "x", 1);
      comm.barrier();
    };
    const tw_status status = STATUS_OF(work());
    if (status == TW_OK) {
      ++*successes;
    } else if (self.rank == tight_rank) {
      EXPECT_TRUE(status == TW_OUT_OF_MEMORY || status == TW_SYSTEM_ERROR) << tw_last_error();
    }
  });
  EXPECT_EQ(*successes % 3, 0) << "room " << room << " on rank " << tight_rank;
  return *successes == 3;
}

size_t descriptors() { return list_directory("/proc/self/fd").size() - 1; }

// The limit bounds descriptors' numbers, not their count.
size_t next_descriptor() {
  const int next = must(dup(STDERR_FILENO), "dup");
  close(next);
  return next;
}

TEST(Limits, OnDescriptorsFailEveryRankOrNone) {
  // With no descriptor to spare, a sanitizer cannot check a pointer.
  if (kSanitized) GTEST_SKIP() << "a sanitizer needs descriptors of its own";
  for (const int rank : {0, 2}) {
    size_t room = 0;
    while (!works_with(RLIMIT_NOFILE, next_descriptor, room, rank) && !HasFailure())
      ASSERT_LT(++room, 32);
    EXPECT_GT(room, 0);
  }
}

TEST(Limits, OnDescriptorsFailASplitOnEveryRankAndLeaveTheParentUsable) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer needs descriptors of its own";
  for (const int tight_rank : {1, 3}) {  // The leader of a group, and a member.
    run_ranks(4, [&](Rank& self) {
      size_t room = 0;
      for (tw_status status = TW_SYSTEM_ERROR; status != TW_OK; ++room) {
        ASSERT_LT(room, 32);
        std::optional<Limit> limit;
        if (self.rank == tight_rank) limit.emplace(RLIMIT_NOFILE, next_descriptor() + room);
        status = STATUS_OF(self.comm.split(self.rank == 0 ? 0 : 1));
        if (status == TW_OK) continue;
        ASSERT_TRUE(
            failed(status, TW_SYSTEM_ERROR, "rank " + std::to_string(tight_rank), "open files"));
      }
      EXPECT_GT(room, 1);
      expect_usable(self.comm);
    });
  }
}

TEST(Confinement, StandardStreamsMayBeClosed) {
  run_ranks(2, {.join = false}, [](Rank& self) {
    const int output = must(dup(STDOUT_FILENO), "dup");
    close(STDIN_FILENO);
    close(STDOUT_FILENO);
    const Comm comm = self.join_another();
    const bool taken = fcntl(STDIN_FILENO, F_GETFD) >= 0 || fcntl(STDOUT_FILENO, F_GETFD) >= 0;
    dup2(output, STDOUT_FILENO);
    ASSERT_FALSE(taken);
    expect_usable(comm);
  });
}

TEST(Limits, OnAddressSpaceFailEveryRankOrNone) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer needs address space of its own";
  const auto mapped = [] { return status_bytes("VmSize"); };
  for (const int rank : {0, 2}) {
    EXPECT_FALSE(works_with(RLIMIT_AS, mapped, 4 * kMiB, rank));
    EXPECT_FALSE(works_with(RLIMIT_AS, mapped, 48 * kMiB, rank));
    for (const size_t room : {128 * kMiB, 256 * kMiB, kGiB})
      works_with(RLIMIT_AS, mapped, room, rank);
    EXPECT_TRUE(works_with(RLIMIT_AS, mapped, 8 * kGiB, rank));
  }
}

TEST(Limits, OnFileSizeGiveAnErrorAndNoSignal) {
  EXPECT_FALSE(works_with(RLIMIT_FSIZE, [] { return size_t{0}; }, 16 * kMiB, 1));
}

// The lines of a file that hold `part`.
std::vector<std::string> lines_with(const std::string& path, std::string_view part) {
  std::vector<std::string> lines;
  std::istringstream text(read_file(path));
  for (std::string line; std::getline(text, line);) {
    if (contains(line, part)) lines.push_back(line);
  }
  return lines;
}

TEST(Leftovers, CannotBeSharedMemoryBecauseNoneHasAName) {
  run_ranks(3, {.join = false}, [](Rank& self) {
    const auto count = [](const char* part) { return lines_with("/proc/self/maps", part).size(); };
    const size_t shared = count(" rw-s ");
    const Comm comm = self.join_another();
    const Window window = comm.window(8 * kMiB);
    expect_usable(comm);
    EXPECT_GT(count("/memfd:"), 0);
    EXPECT_EQ(count(" rw-s "), shared + count("/memfd:"));
  });
}

TEST(Leftovers, OfAKilledJobNeverKeepTheSameIdFromWorkingAgain) {
  const tw_unique_id id = unique_id();
  for (int trial = 0; trial < 20 && !HasFailure(); ++trial) {
    const Shared<std::atomic<int>> progress;
    Job job(3, {.join = false}, [&](Rank& self) {
      ++*progress;
      const auto work = [&] {
        const Comm comm = init(id, self.rank, self.size);
        for (int number = 0;; ++number, ++*progress) expect_usable(comm, number);
      };
      // A rank may see another's death before its own.
      EXPECT_NE(STATUS_OF(work()), TW_OK);
      pause();
    });
    job.await([&] { return *progress >= (trial % 2 == 0 ? 1 : 6); });
    std::this_thread::sleep_for(noise(trial) % 1000 * 1us);
    for (int rank = 0; rank < 3; ++rank) job.kill(rank);
    EXPECT_EQ(job.failures(), "");
    run_ranks(3, {.join = false},
              [&](Rank& self) { expect_usable(init(id, self.rank, self.size)); });
  }
}

TEST(Leftovers, NonePileUpOverManyCommunicators) {
  run_ranks(3, [](Rank& self) {
    const auto census = [] {
      return std::array{descriptors(), list_directory("/proc/self/task").size(),
                        lines_with("/proc/self/maps", "memfd:").size(),
                        kSanitized ? 0 : lines_with("/proc/self/maps", "").size()};
    };
    const auto open_and_close = [&](int times) {
      for (int life = 0; life < times; ++life) {
        const Comm comm = life % 2 == 0 ? self.comm.split(0) : self.join_another();
        const Window window = comm.window(kKiB);
        expect_usable(comm, life);
      }
    };
    open_and_close(4);
    auto before = census();
    before.back() += 8;  // The C allocator maps a little as it goes, and a sanitizer a lot.
    open_and_close(200);
    // A joined thread stays listed for a moment.
    const auto start = Clock::now();
    const auto is_flat = [&] { return std::ranges::equal(census(), before, std::less_equal{}); };
    await([&] { return is_flat() || ms_since(start) > 5000; });
    EXPECT_TRUE(is_flat()) << testing::PrintToString(std::pair(before, census()));
    self.meet();
  });
}

// A control group below this process's own, with half a core.
class HalfACore {
 public:
  HalfACore() {
    const std::string name = "/tilewire-test-" + std::to_string(getpid());
    for (const std::string& line : lines_with("/proc/self/cgroup", "")) {
      const bool first_version = contains(line, ":cpu:") || contains(line, ":cpu,");
      if (!first_version && !line.starts_with("0::")) continue;
      const std::string own =
          (first_version ? "/sys/fs/cgroup/cpu" : "/sys/fs/cgroup") + line.substr(line.find('/'));
      if (!std::filesystem::exists(own + "/cgroup.procs") || mkdir((own + name).c_str(), 0755) != 0)
        continue;
      // Both versions have a period of 100 ms by default.
      if (write_file(own + name + (first_version ? "/cpu.cfs_quota_us" : "/cpu.max"), "50000")) {
        path_ = own + name;
        return;
      }
      rmdir((own + name).c_str());
    }
  }
  HalfACore(const HalfACore&) = delete;
  HalfACore& operator=(const HalfACore&) = delete;
  ~HalfACore() { rmdir(path_.c_str()); }

  [[nodiscard]] bool enter() const {
    return !path_.empty() && write_file(path_ + "/cgroup.procs", "0");
  }

 private:
  std::string path_;
};

void expect_idle_while_waiting(const Rank& self, const Comm& comm) {
  const auto lateness = repeats(1, 5) * 1s;
  comm.barrier();
  const double before = cpu_ms();
  if (self.rank == 0) std::this_thread::sleep_for(lateness);
  comm.barrier();
  EXPECT_LT(cpu_ms() - before, 0.05 * (lateness / 1ms));
}

void expect_crowd_works(const std::function<void()>& confine) {
  run_ranks(8, {.join = false}, [&](Rank& self) {
    confine();
    const Comm comm = self.join_another();
    EXPECT_TRUE(comm.info().oversubscribed);
    EXPECT_EQ(comm.info().threads, 1);
    const Layer layer{.hidden = 16};
    const ExpertParallel ep(comm, layer.options());
    const auto start = Clock::now();
    for (int number = 0; number < repeats(200, 1000); ++number) {
      expect_correct(comm, ep, Round(layer, number, self.size, 2), path(number));
    }
    EXPECT_LT(ms_since(start), allowance_ms(10'000));
    expect_idle_while_waiting(self, comm);
  });
}

TEST(Crowd, OfEightRanksWorksOnTwoCoresAndOnOne) {
  for (const size_t count : {2, 1}) {
    std::vector<int> cores = allowed_cores();
    cores.resize(std::min(count, cores.size()));
    expect_crowd_works([&] { bind_to(cores); });
  }
}

TEST(Crowd, OfEightRanksWorksOnAQuotaOfHalfACore) {
  const HalfACore group;
  if (!is_possible([&] { return group.enter(); }))
    GTEST_SKIP() << "cannot make a cgroup with a CPU quota";
  expect_crowd_works([&] { ASSERT_TRUE(group.enter()); });
  run_ranks(1, {.join = false}, [&](Rank&) {
    ASSERT_TRUE(group.enter());
    EXPECT_EQ(machine().core_quota, 0.5);
    EXPECT_EQ(init().info().threads, 1);
  });
}

TEST(RanksWithACoreEach, AreNotCrowdedAndStillSleepWhenTheyWait) {
  const std::vector<int> cores = allowed_cores();
  if (cores.size() < 2 || machine().core_quota != 0) GTEST_SKIP() << "needs two whole cores";
  run_ranks(2, {.join = false}, [&](Rank& self) {
    bind_to({cores[self.rank]});
    const Comm comm = self.join_another();
    EXPECT_FALSE(comm.info().oversubscribed);
    expect_idle_while_waiting(self, comm);
  });
}

}  // namespace
}  // namespace tilewire::test
