#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <tilewire.hpp>

#include "harness/gather.hpp"

namespace tilewire::harness {

// On the host's clock, which all ranks share.
struct Interval {
  int64_t start_ns;
  int64_t end_ns;
};

// Collective: whether any rank shares its cores. Each knows that only of itself.
inline bool oversubscribed(const Comm& world) {
  return std::ranges::max(gather_one(world, world.info().oversubscribed)) != 0;
}

// Starts the ranks together, and keeps untimed work away from timed work.
class Stopwatch {
 public:
  explicit Stopwatch(const Comm& world)
      : world_(world),
        ranks_(world.size()),
        can_poll_(!oversubscribed(world)),
        one_host_(world.info().hosts == 1),
        gate_(world.window(0, 2)) {}

  template <class Call>
  Interval time(const Call& call) {
    world_.barrier();
    if (!one_host_) {
      world_.barrier();  // Nobody waits long enough in this one to fall asleep.
    } else if (can_poll_) {
      line_up();
    }
    const int64_t start = now_ns();
    call();
    const int64_t end = now_ns();
    world_.barrier();
    return {start, end};
  }

  // Collective: how long a signal takes from rank 0 to rank 1 and back, as those two see it.
  // Nothing unless both exist and have cores of their own.
  std::optional<double> round_trip_ns() {
    if (ranks_ < 2 || !can_poll_) return {};
    constexpr int kTrips = 64;
    constexpr int kPing = 1;  // Signal 0 is line_up's.
    const int rank = world_.rank();
    const Interval interval = time([&] {
      for (int trip = 0; rank < 2 && trip < kTrips; ++trip) {
        if (rank == 0) gate_.signal(1, kPing);
        gate_.wait(1 - rank, ++pings_, kPing);
        if (rank == 1) gate_.signal(0, kPing);
      }
    });
    return static_cast<double>(interval.end_ns - interval.start_ns) / kTrips;
  }

 private:
  static int64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  // A rank that slept in the barrier wakes late. Polling keeps that off its peers' clocks.
  void line_up() {
    arrivals_ += ranks_;
    for (int peer = 0; peer < ranks_; ++peer) gate_.signal(peer);
    for (uint64_t polls = 1; gate_.wait(TW_ANY_PEER, 0) < arrivals_; ++polls) {
      if (polls % 100'000 == 0) gate_.wait(TW_ANY_PEER, arrivals_);  // This one has a deadline.
    }
  }

  const Comm& world_;
  int ranks_;
  bool can_poll_;
  bool one_host_;
  Window gate_;
  uint64_t arrivals_ = 0;
  uint64_t pings_ = 0;
};

}  // namespace tilewire::harness
