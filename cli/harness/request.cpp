#include "harness/request.hpp"

#include <algorithm>
#include <filesystem>

#include "harness/together.hpp"

namespace tilewire::harness {

Problem load_problem(const Comm& world, const Request& request) {
  Problem problem;
  together(world, [&] { problem.routing = open_routing(request.routing); });
  const std::filesystem::path file = request.routing.file;
  problem.name = file.empty() ? "uniform" : file.stem().string();
  problem.shape = {.tokens = request.tokens,
                   .hidden = request.hidden,
                   .top_k = problem.routing->top_k(),
                   .num_experts = problem.routing->num_experts(),
                   .dtype = request.dtype,
                   .invariant = request.invariant,
                   .wire = request.wire,
                   .hosts = world.info().hosts};
  return problem;
}

std::vector<Entrant> chosen(std::vector<Entrant> entrants, const Request& request) {
  std::erase_if(entrants, [&](const Entrant& entrant) {
    return !request.only.empty() && std::ranges::count(request.only, entrant.name) == 0;
  });
  return entrants;
}

}  // namespace tilewire::harness
