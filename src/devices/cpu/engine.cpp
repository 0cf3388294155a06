#include "devices/cpu/engine.hpp"

#include <sched.h>

#include <algorithm>
#include <mutex>

#include "base/patience.hpp"
#include "base/thread.hpp"
#include "devices/cpu/core.hpp"
#include "devices/cpu/rows.hpp"
#include "tilewire/host/coherent.hpp"
#include "tilewire/kernels/control.hpp"

namespace tilewire::cpu {
namespace {

using Entry = kernels::CpuFormat::Entry;
using kernels::control::kSpacing;

constexpr uint32_t kDepth = 1024;
// What one channel may copy before the others have their turn, or a waiter looks at its deadline.
constexpr size_t kTurnBytes = size_t{512} << 10;
// Waking the thread can cost the submitter 20 µs, so it stays up for 100 times as long.
constexpr int64_t kLingerNs = 2 * kNsPerMs;
constexpr int64_t kHourNs = 3'600'000 * kNsPerMs;

}  // namespace

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): each writer has its own lines
struct Engine::Channel : host::Doorbell {
  // Relaxed: a hint, and execute() looks again.
  [[nodiscard]] bool has_work() const {
    return rung.load(std::memory_order_relaxed) != head.load(std::memory_order_relaxed);
  }

  // One turn, for whoever holds `draining`.
  void execute() {
    // Acquire: pairs with the release in ring, so the entries and their sources are visible.
    const uint32_t end = rung.load(std::memory_order_acquire);
    uint32_t slot = head.load(std::memory_order_relaxed);
    for (size_t allowance = kTurnBytes; slot != end; slot = (slot + 1) % kDepth) {
      const Entry& entry = entries[slot];
      if (entry.record != 0) {
        // Release: pairs with the acquire in kernels::finished. The slots are free from here on.
        host::CoherentOps::release(&record, entry.record);
      } else if (!advance(entry.copy, allowance)) {
        break;
      }
    }
    head.store(slot, std::memory_order_relaxed);  // Others read it only as a hint.
  }

  // Goes on with a copy as far as `allowance` lasts. True if that was its end.
  bool advance(const kernels::Copy& copy, size_t& allowance) {
    const size_t bytes = std::min(copy.bytes - copied, allowance);
    void* target = static_cast<char*>(copy.target) + copied;
    const void* source = static_cast<const char*>(copy.source) + copied;
    // The submitter's share of the cache can hold one side, and the engine's the other.
    if (copy.bytes > kTurnBytes && outgrows_cache(copy.bytes)) {
      fan_out(&target, 1, source, bytes, true);
      drain_streams();
    } else {
      Core::copy(target, source, bytes);
    }
    allowance -= bytes;
    const bool ended = copied + bytes == copy.bytes;
    copied = ended ? 0 : copied + bytes;
    return ended;
  }

  Engine* engine = nullptr;
  const Entry* entries = nullptr;

  alignas(kSpacing) uint64_t tail = 0;
  alignas(kSpacing) std::atomic<uint32_t> rung{0};  // the slot after the last entry
  alignas(kSpacing) uint64_t record = 0;

  alignas(kSpacing) std::atomic<uint32_t> head{0};
  size_t copied = 0;  // of the entry at the head
  std::mutex draining;
};

struct Engine::Memory {
  std::array<Channel, kChannels> channels;
  // Not initialised, so that a ring takes pages only as it is used.
  alignas(kSpacing) std::array<std::array<Entry, kDepth>, kChannels> rings;
};

Engine::Engine(const Budget& budget, Bell& waiters)
    : has_core_(budget.threads > 1),
      waiting_(budget.waiting()),
      waiters_(waiters),
      serving_(has_core_) {}

Engine::~Engine() = default;

tw_copy_view Engine::start(uint64_t position) {
  memory_ = std::make_unique_for_overwrite<Memory>();
  for (uint32_t i = 0; i < kChannels; ++i) {
    Channel& channel = memory_->channels[i];
    channel.ring = ring;
    channel.assist = assist;
    channel.engine = this;
    channel.entries = memory_->rings[i].data();
    channel.tail = channel.record = position;
    views_[i].ring = {.entries = memory_->rings[i].data(),
                      .doorbell = static_cast<host::Doorbell*>(&channel),
                      .tail = &channel.tail,
                      .record = &channel.record,
                      .depth = kDepth,
                      .skew = static_cast<uint32_t>(-position % kDepth)};
  }
  if (has_core_) thread_ = start_thread("tilewire-copy", [this] { serve(); });
  return {views_.data(), kChannels};
}

void Engine::stop() {
  if (thread_.joinable()) {
    stopping_.store(true, std::memory_order_relaxed);  // The fence orders it.
    Bell::fence();
    bell_.ring();
    thread_.join();
  }
  if (!memory_) return;
  for (Channel& channel : memory_->channels) {
    const std::scoped_lock lock(channel.draining);
    while (channel.has_work()) channel.execute();
  }
  tell_waiters();
}

void Engine::ring(host::Doorbell& doorbell, uint32_t value) {
  auto& channel = static_cast<Channel&>(doorbell);
  // Release: pairs with the acquire in execute.
  channel.rung.store(value, std::memory_order_release);
  if (!channel.engine->has_core_) return;
  Bell::fence();
  channel.engine->bell_.ring();
}

bool Engine::assist(host::Doorbell& doorbell) {
  auto& channel = static_cast<Channel&>(doorbell);
  // Relaxed: a hint. A waiter need not wait for the thread to wake, which can take 100 µs.
  if (channel.engine->serving_.load(std::memory_order_relaxed)) return false;
  return channel.has_work() && channel.engine->turn(channel);
}

// False if another thread is at it.
bool Engine::turn(Channel& channel) {
  if (!channel.draining.try_lock()) return false;
  const uint64_t before = channel.record;
  channel.execute();
  const bool recorded = channel.record != before;
  channel.draining.unlock();
  // With no thread, even if no record moved: a waiter with more to drain must not sleep.
  if (recorded || !has_core_) tell_waiters();
  return true;
}

void Engine::tell_waiters() {
  Bell::fence();
  waiters_.ring();
}

void Engine::serve() {
  // Relaxed, here and below: joining orders all else.
  while (!stopping_.load(std::memory_order_relaxed)) {
    if (!sweep()) await_work();
  }
}

// Gives each channel a turn. False if none had work.
bool Engine::sweep() {
  constexpr uint32_t kChannelsForEachGlance = 8;
  bool worked = false;
  for (uint32_t i = 0; i < kChannels; ++i) {
    if (i % kChannelsForEachGlance == 0) {
      // Work most likely comes where it last did. Its entry then arrives along with the doorbell.
      Channel& likely = memory_->channels[latest_];
      __builtin_prefetch(likely.entries + likely.head.load(std::memory_order_relaxed));  // A hint.
      worked |= likely.has_work() && turn(likely);
    }
    if (Channel& channel = memory_->channels[i]; channel.has_work() && turn(channel)) {
      worked = true;
      latest_ = i;
    }
  }
  return worked;
}

// Spins, then offers the core to others, then sleeps. Returns after a sweep that found work.
void Engine::await_work() {
  constexpr int kSweepsForEachClock = 16;
  const auto roused = [this] { return sweep() || stopping_.load(std::memory_order_relaxed); };
  const int64_t linger_ns = std::min(kLingerNs, waiting_.yield_ns);
  for (int64_t since = now_ns(), waited = 0; waited < linger_ns; waited = now_ns() - since) {
    if (waited >= waiting_.spin_ns) sched_yield();
    for (int i = 0; i < kSweepsForEachClock; ++i) {
      if (roused()) return;
    }
  }
  const auto wanted = [this] {
    return std::ranges::any_of(memory_->channels, &Channel::has_work) ||
           stopping_.load(std::memory_order_relaxed);
  };
  serving_.store(false, std::memory_order_relaxed);  // See assist.
  for (uint32_t ticket = bell_.listen(); !wanted();) ticket = bell_.sleep(ticket, kHourNs);
  bell_.stop_listening();
  serving_.store(true, std::memory_order_relaxed);
}

}  // namespace tilewire::cpu
