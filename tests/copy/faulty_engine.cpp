#include "faulty_engine.hpp"

#include <algorithm>
#include <array>
#include <memory>

#include "api/handles.hpp"
#include "devices/cpu/engine.hpp"

namespace tilewire::test {
namespace {

// The CPU's engine with no core of its own, behind doorbells that misbehave.
class FaultyEngine final : public CopyEngine {
 public:
  FaultyEngine(Bell& waiters, Faults& faults) : sound_({}, waiters), faults_(faults) {
    ++faults_.alive;
  }
  ~FaultyEngine() override { --faults_.alive; }

  [[nodiscard]] const char* name() const override { return "faulty"; }

  tw_copy_view start(uint64_t position) override {
    held_ = faults_.start_fails ? kEngineResources / 2 : kEngineResources;
    faults_.held += held_;
    if (faults_.start_fails) fail(TW_SYSTEM_ERROR, "no more streams");
    const auto* sound = static_cast<const kernels::ChannelView*>(sound_.start(position).channels);
    for (uint32_t i = 0; i < kChannels; ++i) {
      doorbells_[i] = {{ring, assist}, sound[i].ring, i, &faults_};
      views_[i] = sound[i];
      views_[i].ring.doorbell = &doorbells_[i];
    }
    return {views_.data(), kChannels};
  }

  void stop() override {
    const bool fails = faults_.failing_stops-- > 0;
    const int released = fails ? std::min(held_, 1) : held_;
    held_ -= released;
    faults_.held -= released;
    if (fails) fail(TW_SYSTEM_ERROR, "a stream is busy");
    sound_.stop();
  }

 private:
  struct Doorbell : host::Doorbell {
    kernels::RingView sound;
    uint32_t channel;
    const Faults* faults;
  };

  static void ring(host::Doorbell& doorbell, uint32_t value) {
    const auto& self = static_cast<Doorbell&>(doorbell);
    if (self.channel == self.faults->short_channel) {
      --static_cast<kernels::CpuFormat::Entry*>(self.sound.entries)[value - 2].copy.bytes;
    }
    host::DoorbellOps::doorbell(self.sound.doorbell, value);
  }

  static bool assist(host::Doorbell& doorbell) {
    const auto& self = static_cast<Doorbell&>(doorbell);
    return !self.faults->stalled && self.channel != self.faults->silent_channel &&
           host::DoorbellOps::assist(self.sound.doorbell);
  }

  cpu::Engine sound_;
  Faults& faults_;
  int held_ = 0;
  std::array<Doorbell, kChannels> doorbells_{};
  std::array<kernels::ChannelView, kChannels> views_{};
};

}  // namespace

void use_faulty_engine(tw_comm comm, Faults& faults) {
  Communicator& self = *api::handles().comms.get(comm.id);
  self.copies().choose([&self, &faults] {
    return std::make_unique<FaultyEngine>(self.link().bell(self.link().rank()), faults);
  });
}

}  // namespace tilewire::test
