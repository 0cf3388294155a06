#include "report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <string_view>
#include <vector>

#include "harness/json.hpp"
#include "harness/table.hpp"
#include "verdicts.hpp"

namespace tilewire::bench {
namespace {

using harness::figure;
using harness::Measurement;
using harness::Score;
using harness::Table;
using Results = std::span<const Measurement>;

constexpr int64_t kArenaPageBytes = 2 << 20;

// How many times as fast as MPI a contender is, on each shape.
struct Speedups {
  std::string name;
  std::vector<double> ratios;

  [[nodiscard]] double mean() const { return geometric_mean(ratios); }
};

std::vector<Speedups> speedups_over_mpi(Results results) {
  const std::vector<Score>& scores = results.front().scores;
  const size_t mpi = std::ranges::find(scores, "mpi", &Score::name) - scores.begin();
  std::vector<Speedups> all;
  for (size_t i = 0; mpi < scores.size() && i < scores.size(); ++i) {
    if (i == mpi) continue;
    Speedups& speedups = all.emplace_back(Speedups{scores[i].name, {}});
    for (const Measurement& result : results) {
      speedups.ratios.push_back(result.scores[mpi].total.median_us /
                                result.scores[i].total.median_us);
    }
  }
  return all;
}

void judge_speed(const Measurement& launch, const Speedups& speedups, std::vector<Verdict>& out) {
  const auto at_least = [&](std::string_view what, double ratio, double target) {
    out.push_back({fmt::format("{} over MPI, {}", speedups.name, what),
                   fmt::format("at least {}x", target), times(ratio), ratio >= target});
  };
  const bool shared = speedups.name == "shared";
  if (launch.ranks == 2 && !launch.oversubscribed && (shared || speedups.name == "private")) {
    at_least("geometric mean", speedups.mean(), shared ? 2 : 1.4);
    at_least("worst shape", std::ranges::min(speedups.ratios), shared ? 1.4 : 1);
  }
  if (launch.ranks == 8 && launch.oversubscribed && shared) {
    at_least("geometric mean", speedups.mean(), 4);
  }
}

void judge_memory(Results results, std::vector<Verdict>& out) {
  uint64_t allocations = 0;
  std::vector<int64_t> excesses;
  for (const Measurement& result : results) {
    for (const Score& score : result.scores) {
      if (!score.memory) continue;
      allocations += score.memory->allocations;
      excesses.push_back(std::max<int64_t>(0, score.memory->excess_bytes()));
    }
  }
  if (excesses.empty()) return;
  const int64_t worst = std::ranges::max(excesses);
  out.push_back({"allocations from the system in the steady state", "0",
                 fmt::to_string(allocations), allocations == 0});
  out.push_back({"memory over results, input and partial sums, worst shape",
                 "under the " + harness::byte_size(kArenaPageBytes) + " page that memory grows by",
                 harness::byte_size(worst), worst < kArenaPageBytes});
}

// A table with a row for each shape, and a column for each heading that `cells` fills.
template <class Cells>
Table shape_table(Results results, const Table::Row& headings, const Cells& cells) {
  Table::Row heading = {"Routing", "T, H, K, E"};
  heading.insert(heading.end(), headings.begin(), headings.end());
  Table table(heading, 2);
  for (size_t i = 0; i < results.size(); ++i) {
    const harness::Shape& shape = results[i].shape;
    Table::Row row = {results[i].routing, fmt::format("{}, {}, {}, {}", shape.tokens, shape.hidden,
                                                      shape.top_k, shape.num_experts)};
    cells(i, row);
    table.add(row);
  }
  return table;
}

Table totals_table(Results results, const std::vector<Speedups>& speedups) {
  Table::Row headings;
  for (const Score& score : results.front().scores) headings.push_back(score.name);
  Table::Row means(2 + headings.size());
  means.front() = "geometric mean";
  for (const Speedups& column : speedups) {
    headings.push_back("mpi / " + column.name);
    means.push_back(times(column.mean()));
  }
  if (results.front().round_trip) headings.emplace_back("round trip");
  Table table = shape_table(results, headings, [&](size_t i, Table::Row& row) {
    for (const Score& score : results[i].scores) {
      row.push_back(
          fmt::format("{} ({})", figure(score.total.median_us), figure(score.total.p99_us)));
    }
    for (const Speedups& column : speedups) row.push_back(times(column.ratios[i]));
    if (const auto& trip = results[i].round_trip) {
      row.push_back(fmt::format("{:.0f} to {:.0f} ns", trip->p5_ns, trip->p95_ns));
    }
  });
  if (!speedups.empty() && results.size() > 1) table.add(means);
  return table;
}

Table details_table(Results results) {
  Table::Row headings;
  for (const Score& score : results.front().scores) headings.push_back(score.name);
  for (const Score& score : results.front().scores) {
    if (score.memory) headings.push_back(score.name + " memory");
  }
  return shape_table(results, headings, [&](size_t i, Table::Row& row) {
    for (const Score& score : results[i].scores) {
      row.push_back(figure(score.dispatch.median_us) + " + " + figure(score.combine.median_us));
    }
    for (const Score& score : results[i].scores) {
      if (!score.memory) continue;
      row.push_back(fmt::format("{} + {}; {} of {}", score.memory->allocations,
                                score.memory->for_new_peaks,
                                harness::byte_size(score.memory->extra_bytes),
                                harness::byte_size(score.memory->allowed_bytes)));
    }
  });
}

}  // namespace

void print_report(Results results, bool json) {
  const Measurement& launch = results.front();
  const std::vector<Speedups> speedups = speedups_over_mpi(results);
  std::vector<Verdict> verdicts;
  for (const Speedups& column : speedups) judge_speed(launch, column, verdicts);
  judge_memory(results, verdicts);

  if (json) {
    harness::Json report = {{"results", std::vector(results.begin(), results.end())}};
    for (const Speedups& column : speedups) {
      report["speedup_over_mpi"][column.name] = {{"shapes", column.ratios},
                                                 {"geometric_mean", column.mean()}};
    }
    report["targets"] = verdicts;
    harness::print_json(report);
    return;
  }

  fmt::print("### {}{}, {}, {} caches{}\n\n", harness::counted(launch.ranks, "rank"),
             launch.oversubscribed ? " sharing cores" : "", tw_dtype_name(launch.shape.dtype),
             launch.cold ? "cold" : "warm", launch.shape.invariant ? ", tilewire invariant" : "");
  fmt::print(
      "Dispatch plus combine in µs: median (99th percentile). The experts answer in tilewire's\n"
      "memory (shared) or in the caller's own array (private). All results were verified.\n\n{}\n",
      totals_table(results, speedups).markdown());
  fmt::print(
      "Medians of dispatch + combine. Memory: allocations in measured rounds, in the steady state\n"
      "+ for a new largest batch; bytes held beyond the results, of those in one copy of the "
      "input\n"
      "and of the partial sums.\n\n{}\n",
      details_table(results).markdown());
  print_verdicts(verdicts);
}

}  // namespace tilewire::bench
