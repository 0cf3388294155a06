// Measurements as JSON.
#pragma once

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "harness/measure.hpp"

namespace tilewire::harness {

using Json = nlohmann::ordered_json;

inline void to_json(Json& json, const Timing& timing) {
  json = {{"median_us", timing.median_us}, {"p99_us", timing.p99_us}};
}

inline void to_json(Json& json, const Score& score) {
  json = {{"dispatch", score.dispatch}, {"combine", score.combine}, {"total", score.total}};
  if (score.memory) {
    json["memory"] = {{"allocations", score.memory->allocations},
                      {"allocations_for_new_peaks", score.memory->for_new_peaks},
                      {"extra_bytes", score.memory->extra_bytes},
                      {"allowed_bytes", score.memory->allowed_bytes}};
  }
}

inline void to_json(Json& json, const Measurement& result) {
  json = {{"routing", result.routing},
          {"ranks", result.ranks},
          {"ranks_per_core", result.ranks_per_core},
          {"oversubscribed", result.oversubscribed},
          {"tokens", result.shape.tokens},
          {"hidden", result.shape.hidden},
          {"top_k", result.shape.top_k},
          {"num_experts", result.shape.num_experts},
          {"dtype", tw_dtype_name(result.shape.dtype)},
          {"invariant", result.shape.invariant},
          {"wire", result.shape.wire.name()},
          {"group_scales", result.shape.wire.group_scales},
          {"per_route", result.shape.wire.per_route},
          {"hosts", result.shape.hosts},
          {"crossing_tokens", result.crossing_tokens},
          {"cold", result.cold},
          {"warmup", result.warmup},
          {"rounds", result.rounds},
          {"verified", true}};  // A wrong result throws, so it never becomes a Measurement.
  if (const auto& trip = result.round_trip) {
    json["round_trip"] = {
        {"median_ns", trip->median_ns}, {"p5_ns", trip->p5_ns}, {"p95_ns", trip->p95_ns}};
  }
  for (const Score& score : result.scores) json["contenders"][score.name] = score;
}

// File names and the environment need not be UTF-8.
inline void print_json(const Json& json, int indent = 2) {
  fmt::print("{}\n", json.dump(indent, ' ', false, Json::error_handler_t::replace));
}

}  // namespace tilewire::harness
