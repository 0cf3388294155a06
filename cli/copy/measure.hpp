// Times the copy engine against a cache line's round trip and against memcpy. docs/cli.md gives the
// method.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tilewire::cli {

inline constexpr size_t kSmallCopyBytes = 64;

struct SmallCopies {
  std::string caller;  // "host" or "kernel"
  size_t batch = 0;
  double median_ns = 0;  // for each copy
  double p99_ns = 0;
  std::optional<double> round_trips;  // The median of each turn's ratio.
  std::vector<double> round_trips_by_turn;
};

// What a large copy finds.
enum class Start : uint8_t {
  kWritten,  // The submitter has just written the source and read the target.
  kCold,     // Both have left the caches.
  kAsleep,   // As kWritten, but the engine has been idle for long enough to sleep.
};

struct LargeCopies {
  size_t bytes = 0;
  Start start{};
  double memcpy_gb_s = 0;
  double engine_gb_s = 0;
  double of_memcpy = 0;   // The median of each turn's ratio.
  double free_share = 0;  // of a copy's time that the submitter spends outside the library
  std::vector<double> of_memcpy_by_turn;
};

struct CopyMeasurement {
  std::string engine;
  std::string reason;
  int64_t turns = 0;
  struct RoundTrip {
    double median_ns, p5_ns, p95_ns;
    std::vector<double> ns_by_turn;
  };
  std::optional<RoundTrip> round_trip;  // Unset without a second core.
  std::vector<SmallCopies> small;
  std::vector<LargeCopies> large;
};

// A wrong copy throws.
CopyMeasurement measure_copies(int64_t turns, const std::vector<size_t>& large_bytes);

}  // namespace tilewire::cli
