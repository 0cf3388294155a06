#pragma once

#include <span>

#include "harness/measure.hpp"

namespace tilewire::bench {

// Prints the figures and the targets that they bear on. All have the same ranks and contenders.
void print_report(std::span<const harness::Measurement> results, bool json);

}  // namespace tilewire::bench
