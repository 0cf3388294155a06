// Measures tilewire against MPI and the memory floor. Run it under mpirun, or through
// scripts/bench.
#include <fmt/core.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "harness/failure.hpp"
#include "harness/flags.hpp"
#include "harness/stopwatch.hpp"
#include "harness/table.hpp"
#include "link_report.hpp"
#include "mpi_contender.hpp"
#include "report.hpp"

namespace tilewire::bench {
namespace {

using harness::Request;

struct Options {
  Request request;
  bool suite = false;
  bool quick = false;
  std::string routing_dir;
  size_t piece_bytes = 0;
  std::optional<double> link_gbits;
  std::string save;
};

struct SuiteShape {
  const char* file;  // Null: uniform routing.
  int64_t tokens, hidden, top_k, num_experts;
  bool when_oversubscribed;
};

constexpr std::array<SuiteShape, 11> kSuite = {{
    {nullptr, 1, 5120, 6, 64, false},
    {nullptr, 32, 5120, 6, 64, true},
    {nullptr, 128, 5120, 6, 64, true},
    {nullptr, 128, 7168, 8, 256, false},
    {nullptr, 2048, 7168, 8, 256, false},
    {"olmoe-1b-7b.jsonl", 32, 2048, 8, 64, true},
    {"olmoe-1b-7b.jsonl", 128, 2048, 8, 64, true},
    {"deepseek-v3-decode.json", 32, 7168, 8, 256, true},
    {"deepseek-v3-decode.json", 128, 7168, 8, 256, false},
    {"deepseek-v3-prefill.json", 32, 7168, 8, 256, false},
    {"deepseek-v3-prefill.json", 128, 7168, 8, 256, true},
}};

constexpr std::array<SuiteShape, 3> kSuiteAcrossHosts = {{
    {nullptr, 32, 5120, 6, 64, true},
    {nullptr, 128, 5120, 6, 64, true},
    {nullptr, 2048, 5120, 6, 64, true},
}};

std::vector<Request> suite_requests(const Comm& world, const Options& options) {
  using Shapes = std::span<const SuiteShape>;
  const bool oversubscribed = harness::oversubscribed(world);
  std::vector<Request> requests;
  for (const SuiteShape& shape :
       world.info().hosts > 1 ? Shapes(kSuiteAcrossHosts) : Shapes(kSuite)) {
    if (oversubscribed && !shape.when_oversubscribed) continue;
    if (options.quick && shape.tokens > 128) continue;
    if (shape.file != nullptr && options.routing_dir.empty()) continue;
    Request& request = requests.emplace_back(options.request);
    request.tokens = shape.tokens;
    request.hidden = shape.hidden;
    request.routing.top_k = shape.top_k;
    request.routing.num_experts = shape.num_experts;
    // A round then takes seconds, which the link alone decides.
    if (options.link_gbits && shape.tokens > 128 && !request.method.rounds) {
      request.method.warmup = 2;
      request.method.rounds = 10;
    }
    if (shape.file) request.routing.file = std::filesystem::path(options.routing_dir) / shape.file;
  }
  return requests;
}

// The best size of MPI's messages depends on the shape and the machine, so a short trial picks it.
Pieces fastest_pieces(const Comm& world, const harness::Problem& problem, const Options& options) {
  const bool slow_link = options.link_gbits.has_value();
  if (options.piece_bytes != 0) return {options.piece_bytes, options.piece_bytes, slow_link};
  const size_t batch_bytes = problem.shape.tokens * problem.shape.row_bytes();
  std::vector<size_t> sizes;
  if (batch_bytes <= 2 << 20) sizes.push_back(kJoined);
  for (const size_t bytes : {128 << 10, 320 << 10, 1 << 20, 4 << 20}) {
    sizes.push_back(bytes);
    if (bytes >= batch_bytes) break;
  }
  std::vector<harness::Entrant> variants(sizes.size());
  std::ranges::transform(sizes, variants.begin(),
                         [&](size_t bytes) { return mpi_entrant({bytes, bytes, slow_link}); });
  harness::Method trial = options.request.method;
  trial.warmup = options.quick || slow_link ? 1 : 5;
  trial.rounds = std::clamp<int64_t>((128 << 20) / batch_bytes / world.size(), slow_link ? 3 : 5,
                                     options.quick ? 5 : 101);
  const auto scores = harness::measure(world, problem, variants, trial).scores;
  const auto fastest = [&](harness::Timing harness::Score::* call) {
    const auto median = [&](const harness::Score& score) { return (score.*call).median_us; };
    return sizes[std::ranges::min_element(scores, {}, median) - scores.begin()];
  };
  return {fastest(&harness::Score::dispatch), fastest(&harness::Score::combine), slow_link};
}

void run(const Options& options) {
  const Comm world = init();
  const bool across_hosts = world.info().hosts > 1;
  std::vector<harness::Measurement> results;
  for (Request& request :
       options.suite ? suite_requests(world, options) : std::vector{options.request}) {
    if (options.quick) {
      request.method.warmup = 5;
      request.method.rounds = 20;
    }
    const harness::Problem problem = harness::load_problem(world, request);
    std::vector entrants{mpi_entrant({}), harness::tilewire_shared(), harness::tilewire_private()};
    entrants.push_back(across_hosts ? harness::tilewire_int8() : harness::memory_floor());
    entrants = harness::chosen(entrants, request);
    if (entrants.empty())
      harness::fail("--only names nothing that is measured on {}",
                    harness::counted(world.info().hosts, "host"));
    if (entrants.front().name == "mpi") {
      entrants.front() = mpi_entrant(fastest_pieces(world, problem, options));
    }
    results.push_back(harness::measure(world, problem, entrants, request.method));
  }
  if (world.rank() != 0) return;
  if (!across_hosts) {
    print_report(results, options.request.json);
    return;
  }
  const harness::Json report = link_report(results, options.link_gbits);
  if (options.request.json) {
    harness::print_json(report);
  } else {
    print_link_report(results, options.link_gbits);
  }
  if (!options.save.empty() && !(std::ofstream(options.save) << report << std::flush)) {
    harness::fail("cannot write {}", options.save);
  }
}

int parse_and_run(int argc, char** argv) {
  Options options;
  CLI::App app("Measures dispatch and combine against MPI and the memory floor. Run under mpirun.");
  harness::add_benchmark_flags(app, options.request, {"mpi", "shared", "private", "floor", "int8"});
  auto* suite = app.add_flag("--suite", options.suite, "Measure the standard shapes");
  for (const char* flag : {"--routing", "--tokens", "--hidden", "--top-k", "--experts"}) {
    suite->excludes(flag);
  }
  app.add_option("--routing-dir", options.routing_dir, "The suite's recorded routing")
      ->check(CLI::ExistingDirectory)
      ->needs(suite);
  app.add_flag("--quick", options.quick, "5 + 20 rounds, and no suite shape over 128 tokens")
      ->excludes("--rounds", "--warmup");
  app.add_option("--mpi-piece", options.piece_bytes,
                 "Bytes in MPI's messages (the fastest of a trial)")
      ->check(harness::between(1, 1 << 30));
  app.add_option("--link", options.link_gbits, "The rate of a slow link between hosts, in Gbit/s")
      ->check(CLI::PositiveNumber);
  app.add_option("--save", options.save, "Between hosts: also write the JSON to this file");
  CLI11_PARSE(app, argc, argv);

  start_mpi();
  run(options);
  MPI_Finalize();
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace tilewire::bench

int main(int argc, char** argv) {
  try {
    return tilewire::bench::parse_and_run(argc, argv);
  } catch (const std::exception& error) {
    return tilewire::harness::report_failure("tilewire_bench_mpi", error);
  }
}
