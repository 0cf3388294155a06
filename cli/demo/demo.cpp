// One rank of `tilewire demo`: route, dispatch, run the local experts, combine, and check.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <tilewire.hpp>
#include <vector>

#include "commands.hpp"
#include "demo/model.hpp"
#include "harness/failure.hpp"
#include "harness/floats.hpp"
#include "harness/gather.hpp"
#include "harness/stopwatch.hpp"
#include "harness/table.hpp"
#include "harness/together.hpp"

namespace tilewire::cli {
namespace {

constexpr int kTokens = 128;
constexpr int kPasses = 5;
constexpr tw_dtype kDtype = TW_BFLOAT16;
using Row = std::array<std::byte, sizeof(uint16_t) * kHidden>;

void convert(void* target, tw_dtype to, const void* source, tw_dtype from) {
  const tw_term term = {source, 1.0F, from};
  tw_rows_sum(target, to, &term, 1, kHidden, 0, nullptr, 0);
}

Vector<double> decode(const Row& row) {
  const harness::FloatFormat format(kDtype);
  Vector<double> values{};
  for (size_t i = 0; i < values.size(); ++i) values[i] = format.decode(format.load(row.data(), i));
  return values;
}

// One rank's tokens and their routing.
struct Batch {
  explicit Batch(int rank) {
    const std::vector<float> values = random_values(size_t{kTokens} * kHidden, rank, 1);
    const Router router;
    for (size_t token = 0; token < kTokens; ++token) {
      convert(&x[token], kDtype, &values[token * kHidden], TW_FLOAT32);
      router.route(decode(x[token]), ids[token], weights[token]);
    }
  }

  std::vector<Row> x{kTokens};
  std::vector<std::array<int32_t, kTopK>> ids{kTokens};
  std::vector<std::array<float, kTopK>> weights{kTokens};
};

struct Report {
  int64_t rows = 0;
  int64_t experts = 0;
  // The fastest of the passes.
  double dispatch_us = INFINITY;
  double experts_us = INFINITY;
  double combine_us = INFINITY;
  double error = 0;
};

// The experts answer over the rows that they were sent.
void run_experts(const std::vector<Expert>& experts, const Dispatched& dispatched) {
  Row* row = dispatched.buffer.data<Row>();
  for (size_t local = 0; local < experts.size(); ++local) {
    for (int64_t i = 0; i < dispatched.counts[local]; ++i, ++row) {
      Vector<float> x;
      convert(x.data(), TW_FLOAT32, row, kDtype);
      convert(row, kDtype, experts[local](x).data(), TW_FLOAT32);
    }
  }
}

Report run_layer(const Comm& comm, const Batch& batch, std::vector<Row>& out) {
  const ExpertParallel ep(comm, ep_options(kExperts, kHidden, kTopK, kDtype));
  const std::vector<int32_t> local = ep.local_experts();
  const std::vector<Expert> experts(local.begin(), local.end());
  Report report{.experts = std::ssize(experts)};
  harness::Stopwatch stopwatch(comm);
  const auto time = [&](double& fastest_us, const auto& step) {
    const harness::Interval interval = stopwatch.time(step);
    fastest_us =
        std::min(fastest_us, static_cast<double>(interval.end_ns - interval.start_ns) / 1e3);
  };
  for (int pass = 0; pass < kPasses; ++pass) {
    Dispatched d;
    time(report.dispatch_us, [&] {
      d = ep.dispatch(tw_matrix_of(batch.x.data(), kDtype, kTokens, kHidden),
                      tw_matrix_of(batch.ids.data(), TW_INT32, kTokens, kTopK),
                      tw_matrix_of(batch.weights.data(), TW_FLOAT32, kTokens, kTopK));
    });
    time(report.experts_us, [&] { run_experts(experts, d); });
    time(report.combine_us,
         [&] { ep.combine(d.rows, d, tw_matrix_of(out.data(), kDtype, kTokens, kHidden)); });
    report.rows = d.rows.rows;
  }
  return report;
}

// Runs the whole layer in this process, in float64. Gives the largest error in `out`, as a share of
// its token's largest weighted sum of magnitudes.
double largest_error(const Batch& batch, const std::vector<Row>& out) {
  std::vector<Vector<double>> expected(kTokens);
  std::vector<Vector<double>> magnitude(kTokens);
  for (int id = 0; id < kExperts; ++id) {
    const Expert expert(id);
    for (size_t token = 0; token < kTokens; ++token) {
      const size_t slot = std::ranges::find(batch.ids[token], id) - batch.ids[token].begin();
      if (slot == kTopK) continue;
      const Vector<double> y = expert(decode(batch.x[token]));
      for (size_t i = 0; i < kHidden; ++i) {
        expected[token][i] += batch.weights[token][slot] * y[i];
        magnitude[token][i] += batch.weights[token][slot] * std::abs(y[i]);
      }
    }
  }
  double largest = 0;
  for (size_t token = 0; token < kTokens; ++token) {
    const Vector<double> got = decode(out[token]);
    const double scale = std::ranges::max(magnitude[token]);
    for (size_t i = 0; i < kHidden; ++i) {
      const double error = std::abs(got[i] - expected[token][i]) / scale;
      largest = std::isnan(error) ? INFINITY : std::max(largest, error);
    }
  }
  return largest;
}

std::string bar(int64_t value, int64_t most) {
  constexpr int64_t kWidth = 16;
  const int64_t filled = ((kWidth * value) + most - 1) / most;
  return fmt::format("{:█<{}}{:░<{}}", "", filled, "", kWidth - filled);
}

void print(const std::vector<Report>& reports, double tolerance) {
  fmt::print(
      "One mixture-of-experts layer on {}: {} SwiGLU experts, top-{} with skewed routing,\n"
      "{} tokens of {} {} on each rank.\n\n",
      harness::counted(std::ssize(reports), "rank"), kExperts, kTopK, kTokens, kHidden,
      tw_dtype_name(kDtype));
  harness::Table table(
      {"Rank", "Experts", "Load", "Rows", "Dispatch µs", "Experts µs", "Combine µs", "Error"}, 3);
  const int64_t most = std::ranges::max(reports, {}, &Report::rows).rows;
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    const Report& report = reports[rank];
    table.add({std::to_string(rank), std::to_string(report.experts), bar(report.rows, most),
               std::to_string(report.rows), harness::figure(report.dispatch_us),
               harness::figure(report.experts_us), harness::figure(report.combine_us),
               fmt::format("{:.2f}%", 100 * report.error)});
  }
  fmt::print(
      "{}\nAll {} tokens match the same layer run in one process in float64, within the {:.2f}%\n"
      "that rounding to {} allows.\n",
      table.plain(), kTokens * reports.size(), 100 * tolerance, tw_dtype_name(kDtype));
}

}  // namespace

void demo() {
  const Comm comm = init();
  const Batch batch(comm.rank());
  std::vector<Row> out(kTokens);
  Report report = run_layer(comm, batch, out);
  // The experts round their answers, and combine rounds their sum.
  const double tolerance = 2.01 * harness::FloatFormat(kDtype).roundoff();
  harness::together(comm, [&] {
    report.error = largest_error(batch, out);
    if (report.error > tolerance) {
      harness::fail("the output differs from one process's by {:.2f}%", 100 * report.error);
    }
  });
  const std::vector<Report> reports = harness::gather_one(comm, report);
  if (comm.rank() == 0) print(reports, tolerance);
}

}  // namespace tilewire::cli
