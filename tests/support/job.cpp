#include "support/job.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace tilewire::test {
namespace {

// A child inherits the parent's results, which are not its own failures.
int inherited_results = 0;

int results() {
  return testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count();
}

int exit_status() { return results() > inherited_results ? EXIT_FAILURE : EXIT_SUCCESS; }

void play(Rank self, const Job::Body& body, const JobOptions& options) {
  SCOPED_TRACE(fmt::format("rank {} of {}", self.rank, self.size));
  try {
    if (options.join) self.comm = init(self.ids[0], self.rank, self.size, options.timeout);
    body(self);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "exception: " << error.what();
  }
}

}  // namespace

void await(const std::function<bool()>& ready) {
  while (!ready()) std::this_thread::sleep_for(200us);
}

void Rank::meet() {
  ++meetings;
  ++*arrivals;
  await([&] { return *arrivals >= meetings * size; });
}

void die() {
  std::fflush(nullptr);
  _exit(exit_status());
}

Job::Job(int size, const JobOptions& options, const Body& body)
    : deadline_(Clock::now() + options.deadline) {
  const std::array ids{unique_id(), unique_id(), unique_id()};
  if (!options.hosts.of_rank.empty()) {
    cluster_.emplace(options.hosts);
    // NOLINTNEXTLINE(concurrency-mt-unsafe): tests set variables only in their children
  } else if (std::getenv("TILEWIRE_TEST_HOSTS") != nullptr && !options.threads) {
    cluster_.emplace(Hosts::interleaved(2, size));
  }
  const auto play_rank = [&](int rank) {
    if (cluster_) cluster_->enter(rank);
    play({.rank = rank, .size = size, .ids = ids, .arrivals = &*arrivals_}, body, options);
  };
  if (options.threads) {
    start("the ranks' process", options, [&] {
      std::vector<std::jthread> threads;
      threads.reserve(size);
      for (int rank = 0; rank < size; ++rank) threads.emplace_back(play_rank, rank);
    });
    return;
  }
  for (int rank = 0; rank < size; ++rank) {
    start(fmt::format("rank {}", rank), options, [&] { play_rank(rank); });
  }
}

Job::~Job() {
  for (const Process& process : processes_) {
    if (process.pid != 0) {
      ::kill(process.pid, SIGKILL);
      waitpid(process.pid, nullptr, 0);
    }
    close(process.output);
  }
}

void Job::start(std::string name, const JobOptions& options, const std::function<void()>& main) {
  const int output = must(memfd_create("output", MFD_CLOEXEC), "memfd_create");
  std::fflush(nullptr);
  const pid_t pid = must(fork(), "fork");
  if (pid != 0) {
    processes_.push_back({.name = std::move(name), .pid = pid, .output = output});
    return;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(output, STDOUT_FILENO);
  dup2(output, STDERR_FILENO);
  inherited_results = results();
  for (const auto& [variable, value] : options.environment) set_variable(variable, value);
  main();
  // NOLINTNEXTLINE(concurrency-mt-unsafe): unlike _exit, this runs the leak checker
  std::exit(exit_status());
}

void Job::await(const std::function<bool()>& ready) const {
  test::await([&] { return ready() || Clock::now() > deadline_; });
}

void Job::kill(int rank) {
  Process& process = processes_.at(rank);
  process.killed = true;
  if (process.pid != 0) ::kill(process.pid, SIGKILL);
}

std::string Job::failures() {
  std::string report;
  for (Process& process : processes_) {
    int status = 0;
    await([&] {
      if (process.pid != 0 && waitpid(process.pid, &status, WNOHANG) > 0) process.pid = 0;
      return process.pid == 0;
    });
    std::string end;
    if (process.pid != 0) {
      end = "hangs";
    } else if (WIFEXITED(status) && WEXITSTATUS(status) != 0) {
      end = fmt::format("exited with status {}", WEXITSTATUS(status));
    } else if (WIFSIGNALED(status) && (!process.killed || WTERMSIG(status) != SIGKILL)) {
      end = fmt::format("died of SIG{}", sigabbrev_np(WTERMSIG(status)));
    } else {
      continue;
    }
    report += fmt::format("---- {} {}\n{}", process.name, end,
                          read_file(fmt::format("/proc/self/fd/{}", process.output)));
  }
  return report;
}

void run_ranks(int size, const JobOptions& options, const Job::Body& body) {
  const std::string failures = Job(size, options, body).failures();
  EXPECT_TRUE(failures.empty()) << failures;
}

bool is_possible(const std::function<bool()>& attempt) {
  return Job(1, {.join = false}, [&](Rank&) { _exit(attempt() ? 0 : 1); }).failures().empty();
}

}  // namespace tilewire::test
