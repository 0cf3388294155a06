// A job has two processes above its ranks, and each cleans up if the other is killed: the one that
// the user started, which is here, and under it the supervisor.
#include "run/job.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>
#include <optional>

#include "harness/failure.hpp"
#include "posix.hpp"
#include "run/children.hpp"
#include "run/supervisor.hpp"

namespace tilewire::cli {
namespace {

// The supervisor takes a signal as sent to the whole process group, so one that is aimed at
// "tilewire" by name must not reach it.
void rename_process(std::span<char*> argv, const char* name) {
  prctl(PR_SET_NAME, name);
  const size_t room = std::strlen(argv.front());
  for (char* argument : argv) std::memset(argument, 0, std::strlen(argument));
  std::strncpy(argv.front(), name, room);
}

// This process dies here if SIGINT is pending, unless it was started with that signal ignored.
void unblock_interrupt() {
  sigset_t interrupt;
  sigemptyset(&interrupt);
  sigaddset(&interrupt, SIGINT);
  pthread_sigmask(SIG_UNBLOCK, &interrupt, nullptr);
}

}  // namespace

int run_job(const Job& job, std::span<char*> argv) {
  Signals signals{};
  sigemptyset(&signals.watched);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) {
    sigaddset(&signals.watched, signal);
  }
  sigset_t blocked = signals.watched;
  sigaddset(&blocked, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &blocked, &signals.original_mask);
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, exit statuses would be lost.

  Pipe relay = make_pipe();
  std::optional<Descendants> descendants(std::in_place);
  const pid_t supervisor = checked(fork(), "cannot start the job");
  if (supervisor == 0) {
    relay.writer.reset();
    rename_process(argv, "tw-watch");
    return supervise(job, signals, relay.reader);
  }
  relay.reader.reset();

  int status = 0;
  bool interrupted = false;
  while (waitpid(supervisor, &status, WNOHANG) == 0) {
    const int signal = sigwaitinfo(&signals.watched, nullptr);
    if (signal < 0 || signal == SIGCHLD) continue;
    interrupted |= signal == SIGINT;
    // This fails only if the supervisor is gone, which the loop sees next.
    [[maybe_unused]] const ssize_t sent = write(relay.writer.get(), &signal, sizeof signal);
  }
  if (WIFSIGNALED(status)) harness::fail("the job's supervisor {}", describe_end(status));
  // A shell leaves its loop or script only if the command died of the interrupt.
  if (exit_status(status) == 128 + SIGINT) {
    descendants.reset();
    if (interrupted) std::raise(SIGINT);
    unblock_interrupt();  // Also takes one that the loop had no time to see.
  }
  return exit_status(status);
}

}  // namespace tilewire::cli
