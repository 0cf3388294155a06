// The flags that the benchmark programs share. CLI11 is slow to compile: include this from main
// only.
#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

#include "harness/request.hpp"

namespace tilewire::harness {

// Its limits show in the error, not in the help.
inline CLI::Validator between(int64_t low, int64_t high) {
  return CLI::Range(low, high).description("");
}

inline void add_dtype_flag(CLI::App& app, tw_dtype& target) {
  const auto set_dtype = [&target](const std::string& name) {
    for (const tw_dtype dtype : {TW_FLOAT16, TW_BFLOAT16, TW_FLOAT32}) {
      if (name == tw_dtype_name(dtype)) target = dtype;
    }
  };
  app.add_option_function<std::string>("--dtype", set_dtype, "The elements' type")
      ->check(CLI::IsMember({"float16", "bfloat16", "float32"}))
      ->default_str(tw_dtype_name(target));
}

inline void add_routing_flags(CLI::App& app, Request& request) {
  RoutingOptions& routing = request.routing;
  auto* file =
      app.add_option("--routing", routing.file,
                     "Recorded routing: JSON lines with topk_ids, or SGLang's logical_count")
          ->type_name("FILE")
          ->check([](const std::string& name) {
            return name.empty() ? "the file's name is empty" : "";
          });
  app.add_option("--layer", routing.layer, "Use one layer of the file, not each in turn")
      ->needs(file);
  app.add_option("--experts", routing.num_experts, "Experts in all (the file's, or else 64)")
      ->check(between(1, kMaxExperts));
  app.add_option("--top-k", routing.top_k, "Experts a token (the file's; 8 for counts; else 6)")
      ->check(between(1, kMaxTopK));
  app.add_option("--tokens", request.tokens, "Tokens in one rank's batch")
      ->check(between(1, 1 << 20))
      ->capture_default_str();
  app.add_option("--seed", request.method.seed, "Varies the routing and the data")
      ->capture_default_str();
}

inline void add_benchmark_flags(CLI::App& app, Request& request,
                                const std::vector<std::string>& entrants) {
  add_routing_flags(app, request);
  app.add_option("--hidden", request.hidden, "Elements in a token")
      ->check(between(1, 1 << 24))
      ->capture_default_str();
  add_dtype_flag(app, request.dtype);
  app.add_flag("--invariant", request.invariant, "Sum whole rows in slot order on every path");
  const auto set_wire = [&request](const std::string& name) {
    request.wire.format =
        static_cast<tw_wire>(std::ranges::find(Wire::kNames, name) - Wire::kNames.begin());
  };
  app.add_option_function<std::string>("--wire", set_wire, "Combine's format between hosts")
      ->check(CLI::IsMember({"native", "int8", "fp8"}))
      ->default_str(request.wire.name());
  app.add_flag("--group-scales", request.wire.group_scales, "A scale for each 128 elements");
  app.add_flag("--per-route", request.wire.per_route,
               "Stream a row for each route, on one host too");
  app.add_option("--rounds", request.method.rounds, "Measured rounds (100 to 2000, by the shape)")
      ->check(between(1, 1'000'000));
  app.add_option("--warmup", request.method.warmup, "Rounds before those")
      ->check(between(0, 1'000'000))
      ->capture_default_str();
  app.add_flag("--cold", request.method.cold, "Flush the caches, as large experts' weights would");
  app.add_option("--only", request.only, "Measure just these, separated by commas")
      ->delimiter(',')
      ->check(CLI::IsMember(entrants));
  app.add_flag("--json", request.json, "Print JSON");
}

}  // namespace tilewire::harness
