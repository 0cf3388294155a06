#pragma once

#include <optional>
#include <span>

#include "harness/measure.hpp"

namespace tilewire::bench {

// Prints one launch's measurements across hosts, and the targets that apply, as Markdown or JSON.
// `gbits` is the rate of the link, if that is the limit.
void print_link_report(std::span<const harness::Measurement> results, std::optional<double> gbits,
                       bool json);

}  // namespace tilewire::bench
