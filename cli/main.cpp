// The `tilewire` program: its flags, and which command they lead to.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "commands.hpp"
#include "harness/failure.hpp"
#include "harness/flags.hpp"
#include "harness/machine.hpp"
#include "posix.hpp"
#include "run/job.hpp"

namespace tilewire::cli {
namespace {

constexpr int kUsageError = 2;

constexpr const char* kExamples = R"(Examples:
  tilewire demo
  tilewire run -n 4 -- python serve.py
  tilewire run -n 2 -- tilewire bench ep --tokens 32 --hidden 7168 --top-k 8 --experts 256)";

int parse_and_run(std::span<char*> argv) {
  CLI::App app("Dispatch and combine for mixture-of-experts models.", "tilewire");
  app.set_version_flag("--version", std::string("tilewire ") + tw_version());
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(34);

  // What follows "--" is the ranks' command. The parser never sees it, so it arrives unchanged.
  const auto dashes = std::ranges::find(argv, std::string_view("--"));
  Job job{.ranks = 2, .bind = true, .command = {}};
  if (dashes != argv.end()) job.command.assign(dashes + 1, argv.end());
  const auto add_ranks = [&](CLI::App* command, const char* help) {
    return command->add_option("-n,--ranks", job.ranks, help)
        ->check(harness::between(1, kMaxRanks));
  };

  auto* run = app.add_subcommand("run", "Start ranks on this host: run -n N -- COMMAND [ARGS...]");
  add_ranks(run, "How many")->required();
  run->add_flag_callback("--no-bind", [&] { job.bind = false; }, "Let every rank use every core");
  run->allow_extras();

  auto* demo_command = app.add_subcommand("demo", "Run and check a small mixture-of-experts layer");
  auto* demo_ranks = add_ranks(demo_command, "Ranks to start (2, or a launcher's)");

  auto* bench = app.add_subcommand("bench", "Measure on this machine")->require_subcommand(0, 1);
  harness::Request request;
  auto* ep =
      bench->add_subcommand("ep", "Time and verify dispatch and combine, under any launcher");
  harness::add_benchmark_flags(*ep, request, {"shared", "private", "floor"});
  CopyRequest copy_request;
  auto* copy = bench->add_subcommand("copy", "Time and verify the copy engine, in one process");
  copy->add_option("--mib", copy_request.mib, "Sizes of the large copies, separated by commas")
      ->delimiter(',')
      ->check(harness::between(1, 1024))
      ->capture_default_str();
  copy->add_option("--turns", copy_request.turns, "How often each row is measured")
      ->check(harness::between(1, 100'000))
      ->capture_default_str();
  copy->add_flag("--json", copy_request.json, "Print JSON");
  RowsRequest rows_request;
  auto* rows = bench->add_subcommand("rows", "Time and verify the packed formats, on one core");
  rows->add_option("--hidden", rows_request.hidden, "Elements in a row")
      ->check(harness::between(1, 1 << 20))
      ->capture_default_str();
  harness::add_dtype_flag(*rows, rows_request.dtype);
  rows->add_option("--rows", rows_request.rows,
                   "Batches, separated by commas (in and out of cache)")
      ->delimiter(',')
      ->check(harness::between(1, 1 << 24));
  rows->add_option("--turns", rows_request.turns, "How often each is measured")
      ->check(harness::between(1, 100'000))
      ->capture_default_str();
  rows->add_flag("--json", rows_request.json, "Print JSON");
  auto* routes = bench->add_subcommand("routes", "Print the routing that `ep` would use, as JSON");
  harness::add_routing_flags(*routes, request);
  int64_t count = 0;
  routes->add_option("--count", count, "Tokens to print")
      ->required()
      ->check(harness::between(0, 1 << 23));
  TasksRequest tasks_request;
  auto* tasks = bench->add_subcommand("tasks", "Time and verify the scheduler, in one process");
  tasks->add_option("--tasks", tasks_request.tasks, "Tasks in a round")
      ->check(harness::between(1, 10'000'000))
      ->capture_default_str();
  tasks->add_option("--work-ns", tasks_request.work_ns, "How long each computes")
      ->check(harness::between(0, 1'000'000'000))
      ->capture_default_str();
  tasks->add_option("--workers", tasks_request.workers, "At most this many (all of the cores)")
      ->check(harness::between(1, 1 << 16));
  tasks->add_option("--rounds", tasks_request.rounds, "Measured rounds")
      ->check(harness::between(1, 1'000'000))
      ->capture_default_str();
  tasks->add_flag("--json", tasks_request.json, "Print JSON");

  auto* info_command =
      app.add_subcommand("info", "Show the machine, the back ends and the settings");
  info_command->add_flag("--json", request.json, "Print JSON");
  app.footer(kExamples);  // Last, or the subcommands would inherit it.

  try {
    app.parse(static_cast<int>(dashes - argv.begin()), argv.data());
    if (*run && (job.command.empty() || run->remaining_size() > 0)) {
      throw CLI::ValidationError("run",
                                 "give the command after '--': run -n N [--no-bind] -- COMMAND");
    }
    if (!*run && !job.command.empty()) throw CLI::ExtrasError(job.command);
    if (app.get_subcommands().empty() || (*bench && bench->get_subcommands().empty()))
      throw CLI::CallForHelp();
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : kUsageError;
  }

  if (*demo_command && (*demo_ranks || harness::machine().launcher == std::string_view("none"))) {
    job.command = {std::filesystem::read_symlink("/proc/self/exe"), "demo"};
  }
  if (!job.command.empty()) return run_job(job, argv);
  if (*demo_command) demo();
  if (*ep) bench_ep(request);
  if (*copy) bench_copy(copy_request);
  if (*rows) bench_rows(rows_request);
  if (*routes) bench_routes(request, count);
  if (*tasks) bench_tasks(tasks_request);
  if (*info_command) info(request.json);
  checked(std::fflush(stdout), "cannot write the output");
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace tilewire::cli

int main(int argc, char** argv) {
  try {
    return tilewire::cli::parse_and_run({argv, static_cast<size_t>(argc)});
  } catch (const std::exception& error) {
    return tilewire::harness::report_failure("tilewire", error);
  }
}
