// `tilewire bench rows`: a measurement beside its target, as tables or JSON.
#include <fmt/core.h>

#include <algorithm>

#include "commands.hpp"
#include "harness/failure.hpp"
#include "harness/json.hpp"
#include "harness/machine.hpp"
#include "harness/table.hpp"
#include "rows/measure.hpp"

namespace tilewire::cli {
namespace {

constexpr double kLeastOfMemcpy = 0.70;

struct Measurement {
  RowShape shape;
  int64_t turns;
  std::vector<RowRates> rates;
  std::vector<RowErrors> errors;
};

bool met(const RowRates& row) { return std::min(row.quantize, row.sum) >= kLeastOfMemcpy; }

std::string percent(double share, int digits = 0) {
  return fmt::format("{:.{}f}%", 100 * share, digits);
}

void print_tables(const Measurement& result) {
  const size_t row_bytes = result.shape.hidden * tw_dtype_size(result.shape.dtype);
  harness::Table rates({"format", "rows", "bytes", "memcpy GB/s", "quantise",
                        fmt::format("sum of {}", kSummedRows), "of 1", ""});
  for (const RowRates& row : result.rates) {
    rates.add({row.format, std::to_string(row.rows), harness::byte_size(row.rows * row_bytes),
               harness::figure(row.memcpy_gb_s), percent(row.quantize), percent(row.sum),
               percent(row.dequantize), met(row) ? "met" : "missed"});
  }
  harness::Table errors({"format", "bytes a row", "Gaussian", "outliers", "worst of bound"});
  for (const RowErrors& row : result.errors) {
    errors.add({row.format, std::to_string(row.bytes), percent(row.gaussian, 2),
                percent(row.outliers, 2), percent(row.of_bound)});
  }
  fmt::print(
      "Rows of {} {}, on one core with {}\n\n{}\n"
      "Rows a second, as a share of memcpy's: medians over {}. Quantising and the sum of {} "
      "should\nreach {}.\n\n{}\n"
      "The error's root mean square, as a share of the data's. Every result was verified.\n",
      result.shape.hidden, tw_dtype_name(result.shape.dtype), harness::machine().simd,
      rates.plain(), harness::counted(result.turns, "turn"), kSummedRows, percent(kLeastOfMemcpy),
      errors.plain());
}

harness::Json as_json(const Measurement& result) {
  harness::Json json = {{"hidden", result.shape.hidden},
                        {"dtype", tw_dtype_name(result.shape.dtype)},
                        {"simd", harness::machine().simd},
                        {"turns", result.turns},
                        {"verified", true}};  // A wrong result throws.
  for (const RowRates& row : result.rates) {
    json["rates"].push_back({{"format", row.format},
                             {"rows", row.rows},
                             {"memcpy_gb_s", row.memcpy_gb_s},
                             {"quantize_of_memcpy", row.quantize},
                             {"sum_of_memcpy", row.sum},
                             {"dequantize_of_memcpy", row.dequantize},
                             {"met", met(row)}});
  }
  for (const RowErrors& row : result.errors) {
    json["errors"].push_back({{"format", row.format},
                              {"bytes", row.bytes},
                              {"gaussian", row.gaussian},
                              {"outliers", row.outliers},
                              {"worst_of_bound", row.of_bound}});
  }
  return json;
}

}  // namespace

void bench_rows(const RowsRequest& request) {
  const RowShape shape{request.hidden, request.dtype};
  const size_t row_bytes = shape.hidden * tw_dtype_size(shape.dtype);
  const tw_machine_info machine = harness::machine();
  std::vector<size_t> batches = request.rows;
  if (batches.empty())
    batches = {3 * kSummedRows, 32 * kSummedRows, 4 * machine.cache_bytes / row_bytes};
  Measurement result{shape, request.turns, {}, measure_errors(shape)};
  for (const size_t wanted : batches) {
    const size_t rows = (std::max<size_t>(wanted, 1) + kSummedRows - 1) / kSummedRows * kSummedRows;
    // The source, its copy and its four packed forms.
    if (4 * rows * (row_bytes + 64) > machine.memory_bytes / 2) {
      harness::fail("{} rows of {} bytes would take over half of the machine's memory", rows,
                    row_bytes);
    }
    const std::vector<RowRates> rates = measure_rates(shape, rows, request.turns);
    result.rates.insert(result.rates.end(), rates.begin(), rates.end());
  }
  if (request.json) {
    harness::print_json(as_json(result));
  } else {
    print_tables(result);
  }
}

}  // namespace tilewire::cli
