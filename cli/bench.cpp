#include <fmt/core.h>

#include <algorithm>
#include <span>

#include "commands.hpp"
#include "harness/failure.hpp"
#include "harness/json.hpp"
#include "harness/table.hpp"

namespace tilewire::cli {
namespace {

constexpr int64_t kMaxPrintedSlots = 1 << 23;

void print_table(const harness::Measurement& result) {
  const harness::Shape& shape = result.shape;
  const harness::Wire wire = shape.wire;
  fmt::print("{}{}{}; {} of {} {} on each; top-{} of {}; {} routing{}{}{}{}\n\n",
             harness::counted(result.ranks, "rank"),
             shape.hosts > 1 ? fmt::format(" on {} hosts", shape.hosts) : "",
             result.oversubscribed ? " sharing cores" : "", harness::counted(shape.tokens, "token"),
             shape.hidden, tw_dtype_name(shape.dtype), shape.top_k,
             harness::counted(shape.num_experts, "expert"), result.routing,
             shape.invariant ? "; invariant" : "",
             wire.format == TW_WIRE_NATIVE
                 ? ""
                 : fmt::format("; {} wire{}", wire.name(), wire.group_scales ? " in groups" : ""),
             wire.per_route ? "; per route" : "", result.cold ? "; cold caches" : "");
  harness::Table table({"µs", "dispatch", "p99", "combine", "p99", "both", "p99"});
  for (const harness::Score& score : result.scores) {
    harness::Table::Row row = {score.name};
    for (const harness::Timing& timing : {score.dispatch, score.combine, score.total}) {
      row.push_back(harness::figure(timing.median_us));
      row.push_back(harness::figure(timing.p99_us));
    }
    table.add(row);
  }
  fmt::print(
      "{}\n"
      "Medians of the slowest rank over {}. The experts answer in tilewire's memory (shared)\n"
      "or in the caller's own array (private). The floor is a plain loop over the same bytes.\n"
      "Every round was verified against a float64 reference.\n",
      table.plain(), harness::counted(result.rounds, "round"));
  if (result.round_trip) {
    fmt::print("A signal took {:.0f} ns from rank 0 to rank 1 and back.\n",
               result.round_trip->median_ns);
  }
}

}  // namespace

void bench_ep(const harness::Request& request) {
  const Comm world = init();
  const auto entrants = harness::chosen(
      {harness::tilewire_shared(), harness::tilewire_private(), harness::memory_floor()}, request);
  const harness::Measurement result =
      harness::measure(world, harness::load_problem(world, request), entrants, request.method);
  if (world.rank() != 0) return;
  if (request.json) {
    harness::print_json(result);
  } else {
    print_table(result);
  }
}

void bench_routes(const harness::Request& request, int64_t count) {
  const auto routing = harness::open_routing(request.routing);
  const int64_t top_k = routing->top_k();
  if (count * top_k > kMaxPrintedSlots) {
    harness::fail("--count {} is over the limit of {} for top-{}", count, kMaxPrintedSlots / top_k,
                  top_k);
  }
  harness::Json ids = harness::Json::array();
  harness::Json weights = harness::Json::array();
  harness::Draw draw{.seed = request.method.seed,
                     .tokens = static_cast<uint64_t>(std::min(request.tokens, count))};
  for (harness::Routes routes; std::ssize(ids) < count; ++draw.batch) {
    routing->fill(draw, routes);
    for (size_t slot = 0; slot < routes.ids.size() && std::ssize(ids) < count; slot += top_k) {
      ids.push_back(std::span(routes.ids).subspan(slot, top_k));
      weights.push_back(std::span(routes.weights).subspan(slot, top_k));
    }
  }
  harness::print_json({{"num_experts", routing->num_experts()},
                       {"top_k", top_k},
                       {"ids", std::move(ids)},
                       {"weights", std::move(weights)}},
                      /*indent=*/-1);
}

}  // namespace tilewire::cli
