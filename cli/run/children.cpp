#include "run/children.hpp"

#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "posix.hpp"

namespace tilewire::cli {
namespace {

// A child's id cannot be reused until its parent has waited for it, so these are safe to signal.
std::vector<pid_t> children() {
  std::vector<pid_t> found;
  siginfo_t info{};
  if (waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) < 0) return found;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", error)) {
    std::string stat;  // "id (name) state parent ...", where the name may hold anything.
    std::getline(std::ifstream(entry.path() / "stat"), stat, '\0');
    pid_t id = 0;
    pid_t parent = 0;
    char state = 0;
    std::istringstream(entry.path().filename()) >> id;
    std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent;
    if (id > 0 && parent == getpid()) found.push_back(id);
  }
  return found;
}

}  // namespace

Descendants::Descendants() : inherited_(children()) {
  checked(prctl(PR_SET_CHILD_SUBREAPER, 1), "cannot adopt the job's processes");
}

Descendants::~Descendants() {
  // The children of each generation become ours as it dies.
  for (;;) {
    std::vector<pid_t> killed;
    for (const pid_t id : eldest()) {
      if (kill(id, SIGKILL) == 0) killed.push_back(id);
    }
    if (killed.empty()) return;
    for (const pid_t id : killed) waitpid(id, nullptr, 0);
  }
}

std::vector<pid_t> Descendants::eldest() const {
  std::vector<pid_t> found = children();
  std::erase_if(found, [&](pid_t id) { return std::ranges::count(inherited_, id) != 0; });
  return found;
}

int exit_status(int status) {
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

std::string describe_end(int status) {
  if (!WIFSIGNALED(status)) return fmt::format("exited with code {}", WEXITSTATUS(status));
  const int signal = WTERMSIG(status);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the launcher has one thread
  return fmt::format("was killed by signal {} ({})", signal, strsignal(signal));
}

}  // namespace tilewire::cli
