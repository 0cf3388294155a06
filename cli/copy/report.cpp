// `tilewire bench copy`: a measurement beside its targets, as tables or JSON.
#include <fmt/core.h>

#include <array>

#include "commands.hpp"
#include "copy/measure.hpp"
#include "harness/json.hpp"
#include "harness/table.hpp"

namespace tilewire::cli {
namespace {

using harness::figure;
using harness::Json;

constexpr double kMostRoundTrips = 3;
constexpr double kLeastOfMemcpy = 0.90;
constexpr double kLeastFreeShare = 0.95;

double most_round_trips(const SmallCopies& row) {
  return row.batch == 1 ? kMostRoundTrips : kMostRoundTrips / 4;
}

std::optional<bool> met(const SmallCopies& row) {
  if (!row.round_trips) return {};
  return *row.round_trips <= most_round_trips(row);
}

bool met(const LargeCopies& row) {
  return row.of_memcpy >= kLeastOfMemcpy && row.free_share >= kLeastFreeShare;
}

const char* name_of(Start start) {
  return std::array{"written", "cold", "asleep"}.at(static_cast<size_t>(start));
}
const char* verdict(bool is_met) { return is_met ? "met" : "missed"; }
std::string percent(double share) { return fmt::format("{:.1f}%", 100 * share); }

void print_tables(const CopyMeasurement& result) {
  fmt::print("Engine: {}{}{}\n", result.engine, result.reason.empty() ? "" : ", because ",
             result.reason);
  if (const auto& trip = result.round_trip) {
    fmt::print("A cache line's round trip: {:.0f} ns ({:.0f} to {:.0f} in 9 turns of 10)\n",
               trip->median_ns, trip->p5_ns, trip->p95_ns);
  }

  harness::Table small({harness::byte_size(kSmallCopyBytes) + ", submit to end", "batch", "ns each",
                        "p99", "round trips", "at most", ""});
  for (const SmallCopies& row : result.small) {
    small.add({"from the " + row.caller, std::to_string(row.batch), figure(row.median_ns),
               figure(row.p99_ns), row.round_trips ? figure(*row.round_trips) : "",
               figure(most_round_trips(row)), row.round_trips ? verdict(met(row) == true) : ""});
  }
  harness::Table large({"bytes", "start", "memcpy GB/s", "engine GB/s", "ratio", "core free", ""},
                       2);
  for (const LargeCopies& row : result.large) {
    large.add({harness::byte_size(row.bytes), name_of(row.start), figure(row.memcpy_gb_s),
               figure(row.engine_gb_s), percent(row.of_memcpy), percent(row.free_share),
               verdict(met(row))});
  }
  fmt::print(
      "\n{}\n{}\nMedians over {}. A large copy should reach {:.0f}% of memcpy and leave its "
      "submitter's core {:.0f}% free.\nEvery copy was verified.\n",
      small.plain(), large.plain(), harness::counted(result.turns, "turn"), 100 * kLeastOfMemcpy,
      100 * kLeastFreeShare);
}

Json as_json(const CopyMeasurement& result) {
  // A wrong result throws, so it never becomes a measurement.
  Json json = {{"engine", result.engine},
               {"reason", result.reason},
               {"turns", result.turns},
               {"verified", true}};
  if (const auto& trip = result.round_trip) {
    json["round_trip"] = {{"median_ns", trip->median_ns},
                          {"p5_ns", trip->p5_ns},
                          {"p95_ns", trip->p95_ns},
                          {"ns_by_turn", trip->ns_by_turn}};
  }
  for (const SmallCopies& row : result.small) {
    Json& entry = json["small"].emplace_back(Json{{"caller", row.caller},
                                                  {"bytes", kSmallCopyBytes},
                                                  {"batch", row.batch},
                                                  {"median_ns", row.median_ns},
                                                  {"p99_ns", row.p99_ns}});
    if (row.round_trips)
      entry.update({{"round_trips", *row.round_trips},
                    {"met", met(row) == true},
                    {"round_trips_by_turn", row.round_trips_by_turn}});
  }
  for (const LargeCopies& row : result.large) {
    json["large"].push_back({{"bytes", row.bytes},
                             {"start", name_of(row.start)},
                             {"memcpy_gb_s", row.memcpy_gb_s},
                             {"engine_gb_s", row.engine_gb_s},
                             {"of_memcpy", row.of_memcpy},
                             {"free_share", row.free_share},
                             {"met", met(row)},
                             {"of_memcpy_by_turn", row.of_memcpy_by_turn}});
  }
  return json;
}

}  // namespace

void bench_copy(const CopyRequest& request) {
  std::vector<size_t> bytes = request.mib;
  for (size_t& size : bytes) size <<= 20;
  const CopyMeasurement result = measure_copies(request.turns, bytes);
  if (request.json) {
    harness::print_json(as_json(result));
  } else {
    print_tables(result);
  }
}

}  // namespace tilewire::cli
