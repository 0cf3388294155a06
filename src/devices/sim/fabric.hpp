// The engine of a rank's simulated queue pairs. It executes Ascend950's work entries late, in
// pieces and out of order.
#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <string>
#include <utility>

#include "devices/sim/queue.hpp"

namespace tilewire::sim {

// All calls need the World's Lock.
class Fabric final : public Actor {
 public:
  Fabric(World& world, const Owner& owner, Memory& memory)
      : world_(world), memory_(memory), part_(world, *this, owner) {}

  const kernels::QueueView& add(uint32_t rank, uint32_t ranks, uint64_t position) {
    const auto index = static_cast<uint32_t>(queues_.size());
    return queues_.emplace_back(world_, memory_, rank, ranks, index, position).view();
  }

  // As Queue::end.
  std::optional<std::string> end(const Cluster& launch) {
    std::optional<std::string> first;
    for (Queue& queue : queues_) {
      if (auto reason = queue.end(launch); !first) first = std::move(reason);
    }
    world_.stir();
    return first;
  }

  // Each step makes every blocked core poll again, so it moves many queue pairs.
  kernels::Step step() override {
    constexpr uint64_t kLongestBurst = 8;
    bool due = false;
    for (Queue& queue : queues_) {
      if (queue.due_ns() > world_.now_ns()) continue;
      due = true;
      for (uint64_t moves = world_.draw(1 + world_.draw(kLongestBurst + 1)); moves > 0; --moves) {
        queue.advance();
      }
    }
    return due ? kernels::Step::kAdvanced : kernels::Step::kBlocked;
  }

  [[nodiscard]] int64_t alarm_ns() const override {
    int64_t alarm = kNever;
    for (const Queue& queue : queues_) alarm = std::min(alarm, queue.due_ns());
    return alarm;
  }

 private:
  World& world_;
  Memory& memory_;
  std::deque<Queue> queues_;
  World::Part part_;
};

}  // namespace tilewire::sim
