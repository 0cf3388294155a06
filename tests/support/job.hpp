// Runs a function as every rank of a job, in real processes, and reports what went wrong in them.
#pragma once

#include <sys/mman.h>
#include <sys/types.h>

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "support/hosts.hpp"
#include "support/system.hpp"
#include "tilewire.hpp"

namespace tilewire::test {

// A zeroed T that this process shares with those that it forks later.
template <class T>
class Shared {
 public:
  T& operator*() const { return *static_cast<T*>(mapping_.data()); }
  T* operator->() const { return &**this; }

 private:
  Mapping mapping_{sizeof(T), MAP_SHARED};
};

using Flag = Shared<std::atomic<bool>>;

// Polls until `ready`. The job's deadline ends a wait that never does.
void await(const std::function<bool()>& ready);
inline void await(const Flag& flag) {
  await([&] { return flag->load(); });
}

struct Rank {
  // A barrier that does not use the library, so it also works where that is broken.
  void meet();
  // Joins the other ranks in one more communicator. `which` is 1 or 2.
  [[nodiscard]] Comm join_another(int which = 1) const { return init(ids.at(which), rank, size); }

  int rank = 0;
  int size = 0;
  std::array<tw_unique_id, 3> ids{};  // The first is that of `comm`.
  Comm comm{};
  std::atomic<int>* arrivals = nullptr;
  int meetings = 0;
};

// Ends this rank's process at once, with nothing closed. Its failures so far still count.
[[noreturn]] void die();

struct JobOptions {
  bool threads = false;  // The ranks are threads of one child process.
  bool join = true;      // False leaves `comm` empty.
  std::chrono::milliseconds timeout = 60s;
  std::chrono::milliseconds deadline = full() ? 900s : 120s;  // Beyond this, the job hangs.
  std::map<std::string, std::string> environment{};
  // Not for `threads`. With none, there is one host, or two if TILEWIRE_TEST_HOSTS is set.
  Hosts hosts{};
};

class Job {
 public:
  using Body = std::function<void(Rank&)>;

  Job(int size, const JobOptions& options, const Body& body);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  // Polls until `ready` or the deadline.
  void await(const std::function<bool()>& ready) const;

  // SIGKILL, which then does not count as that rank's failure.
  void kill(int rank);

  // For a job with `hosts`.
  [[nodiscard]] const Cluster& cluster() const { return *cluster_; }

  // Waits for the ranks. Empty if all went well; otherwise each failed assertion, exception, crash,
  // sanitizer report and hang, under the name of its rank.
  [[nodiscard]] std::string failures();

 private:
  struct Process {
    std::string name;
    pid_t pid = 0;  // 0 once reaped.
    int output = -1;
    bool killed = false;
  };

  void start(std::string name, const JobOptions& options, const std::function<void()>& main);

  Shared<std::atomic<int>> arrivals_;
  std::optional<Cluster> cluster_;
  std::vector<Process> processes_;
  Clock::time_point deadline_;
};

// Runs a job to its end, and fails the current test if any rank fails.
void run_ranks(int size, const JobOptions& options, const Job::Body& body);
inline void run_ranks(int size, const Job::Body& body) { run_ranks(size, {}, body); }

// Whether `attempt` returns true in a process of its own: for what takes a privilege.
bool is_possible(const std::function<bool()>& attempt);

}  // namespace tilewire::test
