#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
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
        gate_(world.window(0)) {}

  template <class Call>
  Interval time(const Call& call) {
    world_.barrier();
    if (can_poll_) line_up();
    const int64_t start = now_ns();
    call();
    const int64_t end = now_ns();
    world_.barrier();
    return {start, end};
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
  Window gate_;
  uint64_t arrivals_ = 0;
};

}  // namespace tilewire::harness
