// A CPU thread as a Core (see tilewire/kernels/core.hpp).
#pragma once

#include <hwy/cache_control.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <utility>

#include "base/bell.hpp"
#include "base/float_mode.hpp"
#include "base/patience.hpp"
#include "base/supervisor.hpp"
#include "base/transport.hpp"
#include "devices/cpu/budget.hpp"
#include "devices/cpu/rows.hpp"
#include "tilewire/host/coherent.hpp"
#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/serial_ops.hpp"

namespace tilewire::cpu {

// What the cores of one launch share.
struct Launch {
  Bell* bell = nullptr;  // rung for whatever these cores wait for
  Supervisor* supervisor = nullptr;
  int64_t timeout_ns = 0;
  Waiting waiting;
  Transport* network = nullptr;
  bool stream = false;
  uint32_t cores = 1;
  // Of all workers at all barriers. An atomic add is fine here: it never leaves the process.
  std::atomic<uint64_t> arrivals{0};
  std::atomic<uint32_t> ended{0};  // workers
  std::atomic<bool> timed_out{
      false};  // A worker has. Relaxed: `ended` orders it where that matters.
};

class Core : public kernels::SerialOps, public host::CoherentOps {
 public:
  Core(Launch& launch, uint32_t index, void* scratch)
      : launch_(launch), index_(index), count_(launch.cores), scratch_(scratch) {}
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;
  ~Core() {
    busy();
    drain();
    if (Transport* network = this->network(); network != nullptr && network->backlog() != 0) {
      network->hand_over();
    }
  }

  [[nodiscard]] uint32_t index() const { return index_; }
  [[nodiscard]] uint32_t count() const { return count_; }
  [[nodiscard]] void* scratch() const { return scratch_; }
  static int64_t now_ns() { return tilewire::now_ns(); }

  void arrive() {
    if (index_ == 0) {
      awaited_arrivals_ += count_ - 1;
      return;
    }
    // Release: pairs with the acquire in all_arrived, which then publishes this core's writes.
    launch_.arrivals.fetch_add(1, std::memory_order_release);
    Bell::fence();
    launch_.bell->ring();
  }
  [[nodiscard]] bool all_arrived() const {
    // Acquire: pairs with the release in arrive.
    return launch_.arrivals.load(std::memory_order_acquire) == awaited_arrivals_;
  }

  static void copy(void* target, const void* source, size_t bytes, Place /*place*/ = {}) {
    // Past the size of a core's own cache, memcpy changes to stores that read each line first.
    constexpr size_t kPieceBytes = size_t{128} << 10;
    for (size_t done = 0; done < bytes; done += kPieceBytes) {
      std::memcpy(static_cast<char*>(target) + done, static_cast<const char*>(source) + done,
                  std::min(kPieceBytes, bytes - done));
    }
  }
  void fan_out(void* const* targets, size_t count, const void* source, size_t bytes) {
    streamed_ |= launch_.stream;
    cpu::fan_out(targets, count, source, bytes, launch_.stream);
  }
  bool sum(void* target, tw_dtype dtype, const tw_term* terms, size_t count, size_t elements,
           kernels::Use use) {
    const bool stream = launch_.stream && use == kernels::Use::kLater;
    streamed_ |= stream;
    return cpu::sum(target, dtype, terms, count, elements,
                    {stream, next_, std::exchange(next_count_, 0)});
  }
  static void quantize(void* target, tw_dtype packed, const void* source, tw_dtype dtype,
                       size_t elements) {
    cpu::quantize(target, packed, source, dtype, elements);
  }
  void foresee(const tw_term* terms, size_t count) {
    next_ = terms;
    next_count_ = count;
  }
  void drain() {
    if (streamed_) drain_streams();
    streamed_ = false;
  }

  [[nodiscard]] bool stopped() const {
    return launch_.supervisor->stopped(index_ == 0) ||
           (index_ == 0 && launch_.timed_out.load(std::memory_order_relaxed));
  }

  // Spins, then offers the core to others, then sleeps. Until it sleeps, the leader drives the
  // network, which saves waking a thread for each message.
  void idle(int64_t waited_ns) {
    Transport* network = this->network();
    if (network != nullptr && waited_ns < launch_.waiting.yield_ns && network->poll()) return;
    if (waited_ns < launch_.waiting.spin_ns) {
      hwy::Pause();
    } else if (waited_ns < launch_.waiting.yield_ns) {
      sched_yield();
    } else if (!std::exchange(listening_, true)) {
      if (network != nullptr) network->hand_over();
      ticket_ = launch_.bell->listen();  // The caller polls once more before the sleep.
    } else {
      sleep(ticket_, launch_.timeout_ns - waited_ns);
    }
  }
  void busy() {
    if (std::exchange(listening_, false)) launch_.bell->stop_listening();
  }

 private:
  [[nodiscard]] Transport* network() const { return index_ == 0 ? launch_.network : nullptr; }

  void sleep(uint32_t ticket, int64_t left_ns) {
    // A wait for workers may outlast the timeout.
    ticket_ = launch_.bell->sleep(
        ticket, left_ns > 0 ? std::min(left_ns, kLongestSleepNs) : kLongestSleepNs);
    if (index_ != 0) return;
    // Asking may mean queueing for Python's lock, which is too dear after every ring.
    const int64_t now = now_ns();
    if (ticket_ != ticket && now - asked_ns_ < kLongestSleepNs) return;
    asked_ns_ = now;
    launch_.supervisor->woke();
  }

  const IeeeMode mode_;
  Launch& launch_;
  uint32_t index_;
  uint32_t count_;
  void* scratch_;
  uint64_t awaited_arrivals_ = 0;
  bool listening_ = false;
  uint32_t ticket_ = 0;
  int64_t asked_ns_ = 0;
  bool streamed_ = false;
  const tw_term* next_ = nullptr;
  size_t next_count_ = 0;
};

}  // namespace tilewire::cpu
