// Times schedulers on one Workload, in turns.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <tilewire.hpp>
#include <vector>

#include "harness/tasks/workload.hpp"

namespace tilewire::harness::tasks {

class Contender {
 public:
  Contender() = default;
  Contender(const Contender&) = delete;
  Contender& operator=(const Contender&) = delete;
  virtual ~Contender() = default;

  // Timed: makes the graph, runs it to its end, and frees it.
  virtual void run(Workload& workload) = 0;
  // Not timed: around each turn.
  virtual void enter(Workload& /*workload*/) {}
  virtual void leave() {}
};

struct Entrant {
  std::string name;
  std::unique_ptr<Contender> contender;
};

struct Method {
  int64_t tasks = 10'000;
  int64_t work_ns = 0;
  int64_t rounds = 100;
  // Before each turn, for the threads of the one before to stop spinning.
  std::chrono::milliseconds pause{1};
};

// For each task of a round.
struct Score {
  double median_ns = 0;
  double p99_ns = 0;
};

// By entrant. Throws if a round's result is wrong.
std::vector<Score> measure(Pattern pattern, const std::vector<Entrant>& entrants,
                           const Method& method);

inline constexpr int64_t kWaitingTasks = 10'000;

// tilewire through its C interface: with dependencies "direct" and "inferred" from buffers; and
// direct, with one more task that joins the rest, "alone" and "beside" kWaitingTasks deferred ones.
std::vector<Entrant> tilewire_entrants(const Comm& comm, int workers);

}  // namespace tilewire::harness::tasks
