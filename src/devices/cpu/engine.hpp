// The CPU's copy engine: a thread on a spare core or, where there is none, whoever waits.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>

#include "base/bell.hpp"
#include "base/copy_engine.hpp"
#include "devices/cpu/budget.hpp"
#include "tilewire/host/doorbell.hpp"
#include "tilewire/kernels/copy_formats.hpp"

namespace tilewire::cpu {

class Engine final : public CopyEngine {
 public:
  // `waiters` is rung whenever copies have advanced.
  Engine(const Budget& budget, Bell& waiters);
  ~Engine() override;

  [[nodiscard]] const char* name() const override { return has_core_ ? "thread" : "waiter"; }
  tw_copy_view start(uint64_t position) override;
  void stop() override;

 private:
  struct Channel;
  struct Memory;

  static void ring(host::Doorbell& doorbell, uint32_t value);
  static bool assist(host::Doorbell& doorbell);

  void serve();
  bool sweep();
  bool turn(Channel& channel);
  void await_work();
  void tell_waiters();

  const bool has_core_;
  const Waiting waiting_;
  Bell& waiters_;
  std::unique_ptr<Memory> memory_;
  std::array<kernels::ChannelView, kChannels> views_{};
  std::atomic<bool> serving_;  // There is a thread, and it is awake.
  std::atomic<bool> stopping_{false};
  std::thread thread_;
  alignas(2 * kernels::kLineBytes) Bell bell_;            // for the thread
  alignas(2 * kernels::kLineBytes) uint32_t latest_ = 0;  // the channel that it last served
};

}  // namespace tilewire::cpu
