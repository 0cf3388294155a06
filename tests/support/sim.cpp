#include "support/sim.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <sstream>
#include <utility>

namespace tilewire::test {
namespace {

constexpr int kPassingSeeds = 3;
// A missing wait shows only if the awaited rank happens to be late.
constexpr int kFailingSeeds = 40;

constexpr size_t kMostRanks = 16;

}  // namespace

JobOptions on_sim(int seed, Environment more) {
  more["TILEWIRE_DEVICE"] = "sim";
  more["TILEWIRE_SIM_SEED"] = std::to_string(seed);
  return {.environment = std::move(more)};
}

std::set<std::string> guards_of(const Scenario& scenario, const std::set<std::string>& files) {
  std::set<std::string> guards;
  for (int seed = 0; seed < kPassingSeeds; ++seed) {
    const Shared<std::array<std::array<char, 4096>, kMostRanks>> lists;
    run_ranks(scenario.ranks, on_sim(seed, scenario.environment), [&](Rank& self) {
      scenario.body(self);
      auto& list = lists->at(self.rank);
      ASSERT_LT(std::string_view(self.comm.sim_info().guards).copy(list.data(), list.size()),
                list.size());
    });
    for (const auto& list : *lists) {
      std::istringstream lines(list.data());
      for (std::string guard; std::getline(lines, guard);) {
        const size_t file = guard.find('@') + 1;
        if (files.contains(guard.substr(file, guard.rfind(':') - file))) guards.insert(guard);
      }
    }
  }
  return guards;
}

std::string failures_without(const std::string& guard, const Scenario& scenario) {
  Environment environment = scenario.environment;
  environment["TILEWIRE_SIM_DROP"] = guard;
  for (int seed = 0; seed < kFailingSeeds; ++seed) {
    std::string failures = Job(scenario.ranks, on_sim(seed, environment), scenario.body).failures();
    if (failures.empty()) continue;
    // Or this would blame the guard for any flaw of the scenario's.
    run_ranks(scenario.ranks, on_sim(seed, scenario.environment), scenario.body);
    return failures;
  }
  return {};
}

std::set<std::string> expect_every_guard_matters(const std::vector<Scenario>& scenarios,
                                                 const std::set<std::string>& files) {
  std::map<std::string, std::vector<const Scenario*>> meetings;
  for (const Scenario& scenario : scenarios) {
    for (const std::string& guard : guards_of(scenario, files))
      meetings[guard].push_back(&scenario);
  }
  std::set<std::string> guards;
  for (const auto& meeting : meetings) {
    const std::string& guard = meeting.first;
    EXPECT_TRUE(std::ranges::any_of(
        meeting.second,
        [&](const Scenario* scenario) { return !failures_without(guard, *scenario).empty(); }))
        << "nothing fails without " << guard;
    guards.insert(guard);
  }
  EXPECT_FALSE(guards.empty());
  return guards;
}

}  // namespace tilewire::test
