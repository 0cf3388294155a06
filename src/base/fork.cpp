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

Fd Fd::try_open(const std::function<int()>& create) {
  Fd result;
  const std::scoped_lock lock(process_mutex());
  // Room for a pipe's two ends, so that nothing can fail once they exist.
  process().descriptors.reserve(process().descriptors.size() + 2);
  result.fd_ = create();
  if (result) process().descriptors.push_back(result.fd_);
  return result;
}

Fd Fd::open(std::string_view action, const std::function<int()>& create) {
  Fd result = try_open(create);
  if (!result) fail_errno(action);
  return result;
}

std::pair<Fd, Fd> Fd::pipe() {
  Fd write_end;
  Fd read_end = open("create a pipe", [&] {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) return -1;
    write_end.fd_ = ends[1];
    process().descriptors.push_back(ends[1]);
    return ends[0];
  });
  return {std::move(read_end), std::move(write_end)};
}

}  // namespace tilewire
