// Reads routing recorded from real models. docs/cli.md describes the two formats.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "harness/routing.hpp"

namespace tilewire::harness {

// What the user asked for. A number that the file also states must agree with it.
struct RoutingOptions {
  std::string file;  // Empty: uniformly random routing.
  std::optional<int64_t> layer;
  std::optional<int64_t> num_experts;
  std::optional<int64_t> top_k;
};

// Errors name the file, the place in it and the cause.
std::unique_ptr<Routing> open_routing(const RoutingOptions& options);

}  // namespace tilewire::harness
