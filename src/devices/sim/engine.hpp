// The simulated copy engine. It executes Ascend950's entries late and in pieces, and the seed says
// which channel moves next.
#pragma once

#include <array>
#include <deque>
#include <optional>
#include <vector>

#include "base/copy_engine.hpp"
#include "devices/sim/channel.hpp"

namespace tilewire::sim {

// NOLINTNEXTLINE(misc-multiple-inheritance): both are interfaces
class Engine final : public CopyEngine, public Actor {
 public:
  // Once stopped, it may outlive `device`.
  explicit Engine(Device& device) : device_(device) {}

  [[nodiscard]] const char* name() const override { return "sim"; }

  tw_copy_view start(uint64_t position) override {
    const World::Lock lock(device_.world());
    for (uint32_t i = 0; i < kChannels; ++i) {
      views_[i] = channels_.emplace_back(device_, i, position).view();
    }
    part_.emplace(device_.world(), *this, device_.owner());
    return {views_.data(), kChannels};
  }

  // Takes no turns, so that closing waits for no other rank.
  void stop() override {
    const World::Lock lock(device_.world());
    part_.reset();
    for (Channel& channel : channels_) channel.finish();
    device_.world().stir();
  }

  kernels::Step step() override {
    std::vector<Channel*> busy;
    for (Channel& channel : channels_) {
      if (channel.busy()) busy.push_back(&channel);
    }
    if (busy.empty()) return kernels::Step::kBlocked;
    busy[device_.world().draw(busy.size())]->advance();
    return kernels::Step::kAdvanced;
  }

 private:
  Device& device_;
  std::deque<Channel> channels_;
  std::array<kernels::ChannelView, kChannels> views_{};
  std::optional<World::Part> part_;
};

}  // namespace tilewire::sim
