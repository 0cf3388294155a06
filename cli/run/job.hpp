// `tilewire run`.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace tilewire::cli {

constexpr int kMaxRanks = 1024;

struct Job {
  int ranks = 1;
  bool bind = true;
  std::vector<std::string> command;
};

// Runs the job to its end and returns its exit status, or dies of the SIGINT that ended it. `argv`
// is main's.
int run_job(const Job& job, std::span<char*> argv);

}  // namespace tilewire::cli
