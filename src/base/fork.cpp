#include "base/fork.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <vector>

#include "base/error.hpp"

namespace tilewire {
namespace {

struct Process {
  std::mutex mutex;
  std::vector<int> descriptors;
  uint32_t fork_depth = 0;
};

// Never destroyed: other threads may call in while the process exits.
Process& process() {
  static Process* const state = [] {
    auto* fresh = new Process;
    pthread_atfork([] { process().mutex.lock(); }, [] { process().mutex.unlock(); },
                   [] {
                     Process& child = process();
                     for (const int fd : child.descriptors) close(fd);
                     child.descriptors.clear();
                     ++child.fork_depth;
                     child.mutex.unlock();
                   });
    return fresh;
  }();
  return *state;
}

}  // namespace

std::mutex& process_mutex() { return process().mutex; }

uint32_t fork_depth() { return process().fork_depth; }

Fd::~Fd() {
  if (fd_ < 0) return;
  const std::scoped_lock lock(process_mutex());
  if (std::erase(process().descriptors, fd_) != 0) close(fd_);
}

std::array<Fd, Fd::kMostAtOnce> Fd::adopt(const std::function<void(Raw&)>& create) {
  std::array<Fd, kMostAtOnce> owners;
  Raw fds;
  fds.fill(-1);
  const std::scoped_lock lock(process_mutex());
  process().descriptors.reserve(process().descriptors.size() + fds.size());
  create(fds);
  for (size_t i = 0; i < fds.size(); ++i) {
    if (const int low = fds[i]; low >= 0 && low <= STDERR_FILENO) {
      // The program has closed a standard stream, and may still print to it.
      fds[i] = fcntl(low, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
      close(low);
    }
    if (fds[i] >= 0) process().descriptors.push_back(fds[i]);
    owners[i].fd_ = fds[i];
  }
  return owners;
}

Fd Fd::open(std::string_view action, const std::function<int()>& create) {
  Fd result = std::move(adopt([&](auto& fds) { fds[0] = create(); })[0]);
  if (!result) fail_errno(action);
  return result;
}

std::array<Fd, 2> Fd::pipe() {
  auto ends = adopt([](auto& fds) {
    if (pipe2(fds.data(), O_CLOEXEC | O_NONBLOCK) != 0) fds.fill(-1);
  });
  if (!ends[0] || !ends[1]) fail_errno("create a pipe");
  return {std::move(ends[0]), std::move(ends[1])};
}

}  // namespace tilewire
