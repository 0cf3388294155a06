// What a user asks a benchmark program for.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <tilewire.hpp>
#include <vector>

#include "harness/measure.hpp"
#include "harness/routing_file.hpp"

namespace tilewire::harness {

struct Request {
  RoutingOptions routing;
  int64_t tokens = 128;
  int64_t hidden = 5120;
  tw_dtype dtype = TW_FLOAT16;
  bool invariant = false;
  Wire wire;
  Method method;
  std::vector<std::string> only;  // Names of entrants. Empty: all.
  bool json = false;
};

// Collective: if any rank cannot read the routing, all throw its reason.
Problem load_problem(const Comm& world, const Request& request);

// The entrants that `request.only` names.
std::vector<Entrant> chosen(std::vector<Entrant> entrants, const Request& request);

}  // namespace tilewire::harness
