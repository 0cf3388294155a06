#pragma once

#include <optional>
#include <span>

#include "harness/json.hpp"
#include "harness/measure.hpp"

namespace tilewire::bench {

// One launch's measurements across hosts, and the targets that apply. `gbits` is the rate of the
// link, if that is the limit.
harness::Json link_report(std::span<const harness::Measurement> results,
                          std::optional<double> gbits);
// The same as Markdown.
void print_link_report(std::span<const harness::Measurement> results, std::optional<double> gbits);

}  // namespace tilewire::bench
