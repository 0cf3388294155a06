#include "run/supervisor.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <map>
#include <optional>
#include <set>

#include "harness/failure.hpp"
#include "harness/table.hpp"
#include "run/children.hpp"
#include "run/spawner.hpp"

namespace tilewire::cli {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kGrace = 1s;         // For survivors to report the loss and exit.
constexpr auto kCulpritGrace = 5s;  // For a rank that has left its peers but is slow to exit.
constexpr auto kTermGrace = 2s;     // Between SIGTERM and SIGKILL.
constexpr auto kSameSignal = 1s;    // Between a signal and the parent's relay of it.

// Where the library reports the ranks whose calls failed because of a peer. Exit order cannot tell:
// a rank that raises an exception leaves its peers at once, but may be the last to exit.
class SurvivorBox {
 public:
  SurvivorBox()
      : socket_(checked(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), kWhat)) {
    sockaddr_un address{};
    address.sun_family = AF_UNIX;
    auto* const generic = reinterpret_cast<sockaddr*>(&address);
    // Given no name, the kernel picks an abstract one.
    checked(bind(socket_.get(), generic, sizeof(sa_family_t)), kWhat);
    socklen_t length = sizeof address;
    checked(getsockname(socket_.get(), generic, &length), kWhat);
    name_.assign(&address.sun_path[1], length - offsetof(sockaddr_un, sun_path) - 1);
  }

  [[nodiscard]] int fd() const { return socket_.get(); }
  [[nodiscard]] const std::string& name() const { return name_; }

  [[nodiscard]] std::optional<size_t> next_rank() const {
    std::array<char, 16> text{};
    const ssize_t length = recv(fd(), text.data(), text.size(), 0);
    if (length < 0) return {};
    size_t rank = SIZE_MAX;
    std::from_chars(text.data(), text.data() + length, rank);
    return rank;
  }

 private:
  static constexpr const char* kWhat = "cannot open the job's socket";
  Descriptor socket_;
  std::string name_;
};

class Supervisor {
 public:
  Supervisor(const Signals& signals, const Descriptor& relay)
      : signals_(checked(signalfd(-1, &signals.watched, SFD_CLOEXEC | SFD_NONBLOCK),
                         "cannot watch for signals")),
        relay_(relay) {}

  void start(const Job& job, const sigset_t& signal_mask) {
    const Spawner spawner(job, signal_mask, survivors_.name());
    for (int rank = 0; rank < job.ranks; ++rank) {
      ranks_.push_back({.pid = spawner.start(rank)});
      note_signals();    // Later ranks have missed these.
      note_survivors();  // They wait only briefly for room in the queue.
    }
  }

  int watch() {
    // A wrapper script may die before the program behind it, so orphans are waited for too.
    for (reap(); running() > 0 || !descendants_.eldest().empty(); reap()) {
      if (running() == 0 && failed_.empty() && !terminating_) terminate();
      if (Clock::now() >= deadline_) {
        if (terminating_) break;
        terminate();
      }
      if (terminating_ || sigterm_forwarded_) terminate_orphans();
      std::array<pollfd, 3> events = {
          {{relay_.get(), POLLIN, 0}, {signals_.get(), POLLIN, 0}, {survivors_.fd(), POLLIN, 0}}};
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_ - Clock::now());
      poll(events.data(), events.size(), static_cast<int>(std::clamp(left, 0ms, 60'000ms).count()));
      note_signals();
      if (events.front().revents != 0 && !forward_signal()) return EXIT_FAILURE;
    }
    return verdict();
  }

 private:
  struct Rank {
    pid_t pid;
    std::optional<int> status{};
    bool survivor = false;  // Another rank's failure reached it.
  };
  // A signal that went to the whole process group, as a terminal's Ctrl-C does.
  struct GroupSignal {
    Clock::time_point when;
    size_t ranks_started = 0;
  };

  [[nodiscard]] int64_t running() const {
    return std::ranges::count_if(ranks_, [](const Rank& rank) { return !rank.status; });
  }

  std::vector<Rank>::iterator running_rank(pid_t pid) {
    return std::ranges::find_if(ranks_,
                                [&](const Rank& rank) { return rank.pid == pid && !rank.status; });
  }

  void note_signals() {
    signalfd_siginfo info{};
    while (read(signals_.get(), &info, sizeof info) > 0) {
      group_signals_[static_cast<int>(info.ssi_signo)] = {Clock::now(), ranks_.size()};
    }
  }

  // Passes the parent's signal to the ranks that did not get it themselves. False: the parent died.
  bool forward_signal() {
    int signal = 0;
    if (read(relay_.get(), &signal, sizeof signal) <= 0) return false;
    const GroupSignal group = std::exchange(group_signals_[signal], {});
    const size_t reached = Clock::now() - group.when < kSameSignal ? group.ranks_started : 0;
    for (size_t i = 0; i < ranks_.size(); ++i) {
      const Rank& rank = ranks_[i];
      if (!rank.status && (i >= reached || getpgid(rank.pid) != getpgrp())) kill(rank.pid, signal);
    }
    if (signal == SIGTERM) {
      sigterm_forwarded_ = true;
      group_had_sigterm_ = reached == ranks_.size();
    }
    return true;
  }

  void note_survivors() {
    while (const auto rank = survivors_.next_rank()) {
      if (*rank < ranks_.size()) ranks_[*rank].survivor = true;
    }
  }

  void reap() {
    note_survivors();
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
      terminated_orphans_.erase(pid);
      const auto rank = running_rank(pid);
      if (rank == ranks_.end()) continue;  // An adopted orphan.
      rank->status = status;
      if (status == 0 || terminating_) continue;
      note_survivors();  // It may have written just before it exited.
      failed_.push_back(rank - ranks_.begin());
      deadline_ = std::min(deadline_, Clock::now() + (rank->survivor ? kCulpritGrace : kGrace));
    }
  }

  void terminate() {
    if (running() > 0) {
      fmt::print(stderr, "tilewire run: a rank failed; ending {} that still ran\n",
                 harness::counted(running(), "rank"));
    }
    for (const Rank& rank : ranks_) {
      if (!rank.status) kill(rank.pid, SIGTERM);
    }
    terminating_ = true;
    deadline_ = Clock::now() + kTermGrace;
  }

  // Once each, as they are adopted: a parent that still lives may pass the signal on itself.
  void terminate_orphans() {
    for (const pid_t pid : descendants_.eldest()) {
      if (running_rank(pid) != ranks_.end()) continue;
      if (group_had_sigterm_ && getpgid(pid) == getpgrp()) continue;
      if (terminated_orphans_.insert(pid).second) kill(pid, SIGTERM);
    }
  }

  [[nodiscard]] int verdict() const {
    if (failed_.empty()) return EXIT_SUCCESS;
    const size_t first =
        std::ranges::min(failed_, {}, [&](size_t i) { return ranks_[i].survivor; });
    const Rank& rank = ranks_[first];
    fmt::print(stderr, "tilewire run: rank {} (pid {}) failed first: it {}{}\n", first, rank.pid,
               describe_end(*rank.status),
               rank.survivor ? " after a peer had left or given up" : "");
    return exit_status(*rank.status);
  }

  Descendants descendants_;
  Descriptor signals_;
  const Descriptor& relay_;
  SurvivorBox survivors_;
  std::vector<Rank> ranks_;
  std::vector<size_t> failed_;  // In the order of their exits, without those ended from here.
  std::map<int, GroupSignal> group_signals_;
  Clock::time_point deadline_ = Clock::time_point::max();
  std::set<pid_t> terminated_orphans_;
  bool terminating_ = false;
  bool sigterm_forwarded_ = false;
  bool group_had_sigterm_ = false;
};

}  // namespace

int supervise(const Job& job, const Signals& signals, const Descriptor& relay) {
  Supervisor supervisor(signals, relay);
  try {
    supervisor.start(job, signals.original_mask);
  } catch (const SpawnError& error) {
    harness::report_failure("tilewire run", error);
    return error.status;
  }
  return supervisor.watch();
}

}  // namespace tilewire::cli
