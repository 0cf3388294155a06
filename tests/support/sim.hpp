// Jobs on the sim device, and the proof that their checks bite.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "support/job.hpp"

namespace tilewire::test {

using Environment = std::map<std::string, std::string>;

JobOptions on_sim(int seed, Environment more = {});

// A job that passes on sim.
struct Scenario {
  int ranks;
  Job::Body body;
  Environment environment{};
};

// The guards ("kind@file:line") that a scenario meets in any of `files`. It must pass, and leave
// its communicator open.
std::set<std::string> guards_of(const Scenario& scenario, const std::set<std::string>& files);

// The failures of the first seed on which dropping `guard` fails the scenario; empty if none does.
std::string failures_without(const std::string& guard, const Scenario& scenario);

// Drops, one at a time, each guard in `files` that any scenario meets, and expects one of those
// scenarios to fail. Returns the guards.
std::set<std::string> expect_every_guard_matters(const std::vector<Scenario>& scenarios,
                                                 const std::set<std::string>& files);

}  // namespace tilewire::test
