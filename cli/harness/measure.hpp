// Times contenders against each other in one launch. docs/cli.md gives the method and its reasons.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tilewire.hpp>
#include <vector>

#include "harness/contender.hpp"
#include "harness/routing.hpp"

namespace tilewire::harness {

struct Method {
  int64_t warmup = 20;
  std::optional<int64_t> rounds;  // Unset: 100, and up to 2,000 for small shapes.
  uint64_t seed = 0;
  // Flushes the caches before inputs and answers are written, as large experts' weights would.
  bool cold = false;
};

struct Timing {
  double median_us = 0;
  double p99_us = 0;
};

struct MemoryReport {
  // From the system, in all ranks' measured rounds: in the steady state, and for batches that
  // brought a rank more rows than any before.
  uint64_t allocations = 0;
  uint64_t for_new_peaks = 0;
  // On the rank where the first exceeds the second most: what is held beyond the largest result,
  // and the size of one copy of the input and of the partial sums.
  uint64_t extra_bytes = 0;
  uint64_t allowed_bytes = 0;

  [[nodiscard]] int64_t excess_bytes() const {
    return static_cast<int64_t>(extra_bytes - allowed_bytes);
  }
};

// Of a signal from rank 0 to rank 1 and back, sampled between turns. It is several times longer
// where their cores share no cache, and a virtual machine's cores may move at any time.
struct RoundTrip {
  double median_ns = 0;
  double p5_ns = 0;
  double p95_ns = 0;
};

struct Score {
  std::string name;
  Timing dispatch;
  Timing combine;
  Timing total;  // Of each round's sum.
  std::optional<MemoryReport> memory;
};

struct Measurement {
  std::string routing;  // A name for people.
  Shape shape;
  int ranks = 0;
  // Pairs of a token and another host that it goes to: the mean for one host in one round.
  double crossing_tokens = 0;
  size_t ranks_per_core = 1;  // on rank 0's host
  bool oversubscribed = false;
  bool cold = false;
  int64_t warmup = 0;
  int64_t rounds = 0;
  std::optional<RoundTrip> round_trip;  // Unset for one rank, and where ranks share cores.
  std::vector<Score> scores;            // In the entrants' order.
};

struct Problem {
  std::string name;
  std::unique_ptr<Routing> routing;
  Shape shape;
};

// Collective, with the same result on every rank. A wrong result throws on every rank.
Measurement measure(const Comm& world, const Problem& problem, std::span<const Entrant> entrants,
                    const Method& method);

}  // namespace tilewire::harness
