// A copy engine that fails as a test tells it to.
#pragma once

#include <cstdint>
#include <optional>

#include "tilewire.h"

namespace tilewire::test {

struct Faults {
  bool start_fails = false;                // after acquiring half of its resources
  std::optional<uint32_t> silent_channel;  // never executes
  std::optional<uint32_t> short_channel;   // leaves out the last byte of a copy
  bool stalled = false;                    // No channel executes while this holds.
  int failing_stops = 0;                   // Each releases one resource, and then fails.

  // What the engines did.
  int held = 0;  // resources
  int alive = 0;
};

inline constexpr int kEngineResources = 6;

// For each later start of `comm`'s engine.
void use_faulty_engine(tw_comm comm, Faults& faults);

}  // namespace tilewire::test
