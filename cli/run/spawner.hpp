#pragma once

#include <sys/types.h>

#include <csignal>
#include <stdexcept>
#include <string>

#include "run/job.hpp"
#include "topology.hpp"

namespace tilewire::cli {

// A rank could not be started. `status` is a shell's: 127 for a missing command, or else 126.
struct SpawnError : std::runtime_error {
  SpawnError(const std::string& message, int code) : std::runtime_error(message), status(code) {}
  int status;
};

// Starts ranks, each with its environment, its cores and its standard input.
class Spawner {
 public:
  Spawner(const Job& job, const sigset_t& signal_mask, const std::string& notify_name);

  // Returns once the rank runs its command.
  [[nodiscard]] pid_t start(int rank) const;

 private:
  [[noreturn]] void become(int rank, pid_t parent) const;

  const Job& job_;
  sigset_t signal_mask_;
  Topology topology_;
};

}  // namespace tilewire::cli
