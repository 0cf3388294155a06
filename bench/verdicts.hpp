// Targets, beside what was measured.
#pragma once

#include <cmath>
#include <span>
#include <string>

#include "harness/json.hpp"
#include "harness/table.hpp"

namespace tilewire::bench {

struct Verdict {
  std::string what;
  std::string target;
  std::string measured;
  bool met;
};

inline void to_json(harness::Json& json, const Verdict& verdict) {
  json = {{"what", verdict.what},
          {"target", verdict.target},
          {"measured", verdict.measured},
          {"met", verdict.met}};
}

inline void print_verdicts(std::span<const Verdict> verdicts) {
  harness::Table table({"Figure", "Target", "Measured", "Met"}, 2);
  for (const auto& [what, target, measured, met] : verdicts) {
    table.add({what, target, measured, met ? "yes" : "no"});
  }
  if (!verdicts.empty()) fmt::print("{}\n", table.markdown());
}

inline std::string times(double ratio) { return harness::figure(ratio) + "x"; }

inline double geometric_mean(std::span<const double> ratios) {
  double logs = 0;
  for (const double ratio : ratios) logs += std::log(ratio);
  return std::exp(logs / static_cast<double>(ratios.size()));
}

}  // namespace tilewire::bench
