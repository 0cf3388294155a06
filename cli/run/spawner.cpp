#include "run/spawner.hpp"

#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <random>
#include <vector>

#include "harness/machine.hpp"
#include "posix.hpp"
#include "run/children.hpp"

// NOLINTBEGIN(concurrency-mt-unsafe): the launcher has one thread, so it may change its environment
namespace tilewire::cli {
namespace {

void set(const char* name, const std::string& value, bool replace = true) {
  checked(setenv(name, value.c_str(), replace ? 1 : 0), "cannot set the ranks' environment");
}

std::string random_token() {
  std::random_device random("/dev/urandom");
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

}  // namespace

Spawner::Spawner(const Job& job, const sigset_t& signal_mask, const std::string& notify_name)
    : job_(job), signal_mask_(signal_mask) {
  set("TILEWIRE_SIZE", std::to_string(job.ranks));
  set("TILEWIRE_TOKEN", random_token());
  set("TILEWIRE_NOTIFY", notify_name);
  unsetenv("TILEWIRE_ROOT");
  // Ranks find `tilewire` even where it is not installed. Last, so that it hides nothing.
  const char* path = std::getenv("PATH");
  set("PATH", fmt::format("{}:{}", path ? path : "/usr/bin:/bin",
                          std::filesystem::read_symlink("/proc/self/exe").parent_path().string()));
}

pid_t Spawner::start(int rank) const {
  Pipe report = make_pipe();  // Closes unused if the command starts.
  const pid_t parent = getpid();
  const pid_t child = checked(fork(), "cannot start a rank");
  if (child == 0) {
    try {
      become(rank, parent);
    } catch (const std::system_error& error) {
      dprintf(report.writer.get(), "%s", error.what());
      _exit(error.code() == std::errc::no_such_file_or_directory ? 127 : 126);
    }
  }
  report.writer.reset();
  std::array<char, 1024> message{};
  if (read(report.reader.get(), message.data(), message.size() - 1) <= 0) return child;
  int status = 0;
  waitpid(child, &status, 0);
  throw SpawnError(message.data(), exit_status(status));
}

void Spawner::become(int rank, pid_t parent) const {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(EXIT_FAILURE);  // It died before that took effect.

  int threads = topology_.share_size(rank, job_.ranks);
  if (const double quota = harness::machine().core_quota; quota > 0) {
    threads = std::clamp(static_cast<int>(quota / job_.ranks), 1, threads);
  }
  set("OMP_NUM_THREADS", std::to_string(threads), /*replace=*/false);
  set("TILEWIRE_RANK", std::to_string(rank));
  if (job_.bind) topology_.bind(rank, job_.ranks);
  if (rank != 0) {
    const Descriptor empty(open("/dev/null", O_RDONLY | O_CLOEXEC));
    checked(dup2(empty.get(), STDIN_FILENO), "cannot read from /dev/null");
  }

  std::vector<std::string> words = job_.command;
  std::vector<char*> argv(words.size() + 1);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  const std::string what = fmt::format("cannot run '{}'", words.front());
  pthread_sigmask(SIG_SETMASK, &signal_mask_, nullptr);
  execvp(argv.front(), argv.data());
  throw std::system_error(errno, std::generic_category(), what);
}

}  // namespace tilewire::cli
// NOLINTEND(concurrency-mt-unsafe)
