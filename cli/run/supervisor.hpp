#pragma once

#include <csignal>

#include "posix.hpp"
#include "run/job.hpp"

namespace tilewire::cli {

struct Signals {
  sigset_t watched;        // Blocked by the caller.
  sigset_t original_mask;  // For the ranks.
};

// Starts the ranks, watches them to their end, and returns the job's exit status. `relay` brings
// the signals that the parent received, and closes if the parent dies.
int supervise(const Job& job, const Signals& signals, const Descriptor& relay);

}  // namespace tilewire::cli
