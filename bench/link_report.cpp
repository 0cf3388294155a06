#include "link_report.hpp"

#include <algorithm>
#include <string_view>
#include <vector>

#include "verdicts.hpp"

namespace tilewire::bench {
namespace {

using harness::figure;
using harness::Measurement;
using harness::Score;
using harness::Table;
using Call = harness::Timing Score::*;

const Score* find(const Measurement& result, std::string_view name) {
  const auto found = std::ranges::find(result.scores, name, &Score::name);
  return found == result.scores.end() ? nullptr : &*found;
}

std::optional<double> speedup(const Measurement& result, const Score& score, Call call) {
  const Score* mpi = find(result, "mpi");
  if (mpi == nullptr || mpi == &score) return {};
  return (mpi->*call).median_us / (score.*call).median_us;
}

// The part of one direction of the link that rows fill, over a dispatch and its combine. A token
// counts once for each host that it must reach, and scales, routes and headers do not count.
double fill(const Measurement& result, const Score& score, double gbits) {
  const harness::Shape& shape = result.shape;
  const bool quantised =
      score.name == "int8" || (score.name != "mpi" && shape.wire.format != TW_WIRE_NATIVE);
  const size_t both_ways = shape.row_bytes() + (quantised ? shape.hidden : shape.row_bytes());
  return result.crossing_tokens * static_cast<double>(both_ways) * 8 /
         (score.total.median_us * gbits * 1e3);
}

std::string percent(double part) { return fmt::format("{:.1f}%", 100 * part); }

std::vector<Verdict> judge(std::span<const Measurement> results, std::optional<double> gbits) {
  std::vector<Verdict> verdicts;
  const auto over_mpi = [&](std::string_view name, Call call) {
    std::vector<double> ratios;
    for (const Measurement& result : results) {
      const Score* score = find(result, name);
      if (const auto ratio = score != nullptr ? speedup(result, *score, call) : std::nullopt)
        ratios.push_back(*ratio);
    }
    return ratios;
  };
  const auto at_least = [&](const char* what, const std::vector<double>& ratios, auto summary,
                            double target) {
    if (ratios.empty()) return;
    verdicts.push_back({what, fmt::format("at least {}x", target), times(summary(ratios)),
                        summary(ratios) >= target});
  };
  const std::vector<double> native = over_mpi("shared", &Score::total);
  const Measurement& launch = results.front();
  if (gbits && launch.shape.hosts == 2 && launch.ranks == 8) {
    at_least("native over MPI, worst shape", native, std::ranges::min, 2);
  } else {
    at_least("native over MPI, worst shape", native, std::ranges::min, 0.95);
  }
  if (!gbits) {
    at_least("native over MPI, geometric mean", native, geometric_mean, 1);
    return verdicts;
  }
  if (launch.shape.hosts == 2 && launch.ranks == 2) {
    at_least("INT8 combine over MPI, worst shape", over_mpi("int8", &Score::combine),
             std::ranges::min, 1.8);
  }
  std::vector<double> fills;
  for (const Measurement& result : results) {
    const Score* score = find(result, "shared");
    if (score != nullptr && result.shape.tokens >= 128)
      fills.push_back(fill(result, *score, *gbits));
  }
  if (!fills.empty()) {
    const double least = std::ranges::min(fills);
    verdicts.push_back({"link filled by rows, worst shape from 128 tokens", "at least 90%",
                        percent(least), least >= 0.9});
  }
  return verdicts;
}

}  // namespace

harness::Json link_report(std::span<const Measurement> results, std::optional<double> gbits) {
  return {{"gbits", gbits ? harness::Json(*gbits) : harness::Json()},
          {"results", std::vector(results.begin(), results.end())},
          {"targets", judge(results, gbits)}};
}

void print_link_report(std::span<const Measurement> results, std::optional<double> gbits) {
  const Measurement& launch = results.front();
  fmt::print("### {} on {} hosts, {}\n\nMedians in µs. All results were verified.\n\n",
             harness::counted(launch.ranks, "rank"), launch.shape.hosts,
             gbits ? fmt::format("{:g} Gbit/s", *gbits) : "unshaped");
  Table::Row headings{"T, H, K, E", "",       "dispatch",      "combine",   "both",
                      "p99",        "rounds", "mpi / combine", "mpi / both"};
  if (gbits) headings.emplace_back("link filled");
  Table table(headings, 2);
  for (const Measurement& result : results) {
    const harness::Shape& shape = result.shape;
    for (const Score& score : result.scores) {
      Table::Row row{
          fmt::format("{}, {}, {}, {}", shape.tokens, shape.hidden, shape.top_k, shape.num_experts),
          score.name,
          figure(score.dispatch.median_us),
          figure(score.combine.median_us),
          figure(score.total.median_us),
          result.rounds >= 100 ? figure(score.total.p99_us) : "",
          std::to_string(result.rounds)};
      for (const Call call : {&Score::combine, &Score::total}) {
        row.push_back(speedup(result, score, call).transform(times).value_or(""));
      }
      if (gbits) row.push_back(percent(fill(result, score, *gbits)));
      table.add(row);
    }
  }
  fmt::print("{}\n", table.markdown());
  print_verdicts(judge(results, gbits));
}

}  // namespace tilewire::bench
