#include <fmt/core.h>

#include <algorithm>
#include <string_view>

#include "commands.hpp"
#include "harness/failure.hpp"
#include "harness/json.hpp"
#include "harness/table.hpp"
#include "harness/tasks/measure.hpp"

namespace tilewire::cli {

void bench_tasks(const TasksRequest& request) {
  namespace tasks = harness::tasks;
  const Comm comm = init(unique_id(), 0, 1);
  if (comm.info().device != std::string_view("cpu")) {
    harness::fail("the device is {}, but only the CPU can be timed", comm.info().device);
  }
  const int threads = comm.info().threads;
  const int workers = request.workers == 0 ? threads : std::min(request.workers, threads);
  const std::vector<tasks::Entrant> entrants = tasks::tilewire_entrants(comm, workers);
  const tasks::Method method{request.tasks, request.work_ns, request.rounds};

  harness::Json json = {{"tasks", method.tasks},   {"work_ns", method.work_ns},
                        {"workers", workers},      {"waiting", tasks::kWaitingTasks},
                        {"rounds", method.rounds}, {"verified", true}};  // A wrong result throws.
  harness::Table::Row heading = {"ns a task"};
  for (const tasks::Entrant& entrant : entrants)
    heading.insert(heading.end(), {entrant.name, "p99"});
  harness::Table table(heading);
  for (const tasks::Pattern pattern : tasks::kPatterns) {
    const std::vector<tasks::Score> scores = tasks::measure(pattern, entrants, method);
    harness::Table::Row row = {name_of(pattern)};
    for (size_t i = 0; i < scores.size(); ++i) {
      const auto [median, p99] = scores[i];
      json["patterns"][name_of(pattern)][entrants[i].name] = {{"median_ns", median},
                                                              {"p99_ns", p99}};
      row.insert(row.end(), {harness::figure(median), harness::figure(p99)});
    }
    table.add(row);
  }
  if (request.json) {
    harness::print_json(json);
    return;
  }
  fmt::print(
      "{} of {} ns on {}\n\n{}\n"
      "Medians over {} of submitting, running and waiting. Dependencies are given directly, or\n"
      "inferred from buffers. The last two add a task that joins the rest, and run alone or "
      "beside\n"
      "{} deferred tasks that wait. Every round's result was verified.\n",
      harness::counted(method.tasks, "task"), method.work_ns, harness::counted(workers, "worker"),
      table.plain(), harness::counted(method.rounds, "round"), tasks::kWaitingTasks);
}

}  // namespace tilewire::cli
