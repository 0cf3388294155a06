// Measures tilewire's scheduler against OpenMP tasks and oneTBB's flow graph, and prints Markdown.
#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <string>
#include <string_view>

#include "harness/failure.hpp"
#include "harness/table.hpp"
#include "peers.hpp"

namespace tilewire::bench {
namespace {

namespace tasks = harness::tasks;
using harness::figure;

constexpr double kOpenMpTarget = 2;
constexpr double kTbbTarget = 1;
constexpr double kWaitingTarget = 0.9;

std::string judged(double ratio, double target, bool has_target) {
  return fmt::format("{:.2f}{}", ratio, has_target && ratio < target ? " MISSED" : "");
}

void compare(const Comm& comm, int threads, const tasks::Method& method, bool has_targets) {
  std::vector<tasks::Entrant> entrants = tasks::tilewire_entrants(comm, threads);
  entrants.push_back({"OpenMP", openmp_tasks(threads, false)});
  entrants.push_back({"waves", openmp_tasks(threads, true)});
  entrants.push_back({"queued", tbb_flow_graph(threads, Flow::kQueued)});
  entrants.push_back({"lightweight", tbb_flow_graph(threads, Flow::kLightweight)});
  entrants.push_back({"kept", tbb_flow_graph(threads, Flow::kKept)});

  harness::Table table({"ns a task", "direct", "p99", "inferred", "OpenMP", "oneTBB", "kept",
                        "x OpenMP", "inferred x OpenMP", "x oneTBB", "beside waiting"});
  for (const tasks::Pattern pattern : tasks::kPatterns) {
    const std::vector<tasks::Score> scores = tasks::measure(pattern, entrants, method);
    std::map<std::string, double> ns;
    for (size_t i = 0; i < scores.size(); ++i) ns[entrants[i].name] = scores[i].median_ns;
    const double direct = ns["direct"];
    const double openmp = std::min(ns["OpenMP"], ns["waves"]);
    const double tbb = std::min(ns["queued"], ns["lightweight"]);
    table.add({name_of(pattern), figure(direct), figure(scores.front().p99_ns),
               figure(ns["inferred"]), figure(openmp), figure(tbb), figure(ns["kept"]),
               judged(openmp / direct, kOpenMpTarget, has_targets),
               judged(openmp / ns["inferred"], kOpenMpTarget, has_targets),
               judged(tbb / direct, kTbbTarget, has_targets),
               judged(ns["alone"] / ns["beside"], kWaitingTarget, has_targets)});
  }
  fmt::print("### {} of {} ns on {}\n\n{}\n", harness::counted(method.tasks, "task"),
             method.work_ns, harness::counted(threads, "thread"), table.markdown());
}

void compare_all(bool quick) {
  const Comm comm = init(unique_id(), 0, 1);
  const int threads = comm.info().threads;
  const int64_t rounds = quick ? 20 : 100;
  constexpr std::chrono::milliseconds kPause{15};  // libgomp's threads spin for milliseconds.
  fmt::print(
      "## Tasks\n\n"
      "Each round makes a graph, runs it and frees it, and its result is verified. Each peer is\n"
      "the faster of two forms. \"kept\" is oneTBB only running a graph made before. The last "
      "column\n"
      "is the speed that remains beside {} deferred tasks. Targets for 10000 empty tasks:\n"
      "{}x OpenMP, {}x oneTBB, and {}.\n\n",
      tasks::kWaitingTasks, kOpenMpTarget, kTbbTarget, kWaitingTarget);
  compare(comm, threads, {10'000, 0, rounds, kPause}, true);
  if (threads > 1) compare(comm, 1, {10'000, 0, rounds, kPause}, true);
  compare(comm, threads, {128, 0, rounds, kPause}, false);
  compare(comm, threads, {512, 5'000, rounds, kPause}, false);
}

}  // namespace
}  // namespace tilewire::bench

int main(int argc, char** argv) {
  try {
    const bool quick = argc == 2 && argv[1] == std::string_view("--quick");
    if (argc > 1 && !quick) tilewire::harness::fail("the only option is --quick");
    tilewire::bench::compare_all(quick);
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    return tilewire::harness::report_failure("tilewire_bench_tasks", error);
  }
}
