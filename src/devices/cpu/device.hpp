// Runs a kernel on as many of a rank's threads as its batch is worth.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <vector>

#include "base/bell.hpp"
#include "devices/cpu/budget.hpp"
#include "devices/cpu/core.hpp"
#include "devices/cpu/rows.hpp"
#include "devices/cpu/team.hpp"
#include "tilewire/kernels/core.hpp"

namespace tilewire::cpu {

// What a launch will move.
struct Batch {
  size_t bytes = 0;            // about what this rank reads and writes
  bool for_far_cores = false;  // Most of what it writes will be read on another die.
  uint32_t cores = 0;          // The most to use, whatever its size; 0 leaves that to the device.
};

class Device {
 public:
  Device(const Budget& budget, Bell& bell, Transport* network = nullptr)
      : budget_(budget), bell_(bell), network_(network) {}

  [[nodiscard]] const Budget& budget() const { return budget_; }

  // Whether a batch is written past the cache.
  [[nodiscard]] bool streams(Batch batch) const {
    if (batch.bytes < kLeastStreamedBytes) return false;
    // Memory is as near to a far core as this cache is, and streamed stores do not wait for it.
    if (batch.for_far_cores) return true;
    // Ranks that share a core share its cache too.
    const double cores = std::min<double>(budget_.cores, threads_for(batch));
    return outgrows_cache(static_cast<size_t>(static_cast<double>(batch.bytes) / cores));
  }

  // The setting of a launch on the calling thread alone.
  [[nodiscard]] Launch solo(Supervisor& supervisor, int64_t timeout_ns) const {
    return {&bell_, &supervisor, timeout_ns, budget_.waiting(), network_};
  }

  // Makes the memory that a launch needs.
  template <class Layout>
  void prepare(const Layout& layout, Batch batch) {
    const size_t bytes = threads_for(batch) * (layout.shared_bytes + layout.scratch_bytes);
    if (workspace_.size() * sizeof(Line) < bytes) workspace_.resize(bytes / sizeof(Line));
  }

  // Runs `Kernel` to its end, one launch at a time. If the leader does not finish, `halt(ending)`
  // must stop the other cores.
  template <class Kernel, class Link, class Halt>
  bool launch(const Link& link, const typename Kernel::Args& args,
              const typename Kernel::Layout& layout, Batch batch, Supervisor& supervisor,
              int64_t timeout_ns, Halt halt) {
    Launch launch = solo(supervisor, timeout_ns);
    if (const uint32_t threads = threads_for(batch); threads > 1)
      launch.cores = team_.muster(threads);
    launch.stream = streams(batch);
    char* shared = reinterpret_cast<char*>(workspace_.data());
    char* scratch = shared + (launch.cores * layout.shared_bytes);

    std::atomic<bool> finished = true;
    auto job = [&](uint32_t index) {
      Core core(launch, index, scratch + (index * layout.scratch_bytes));
      Kernel kernel(core, link, args, shared);
      try {
        kernels::Ending ending = kernels::run(core, kernel, timeout_ns);
        if (launch.cores > 1) ending = meet(core, launch, ending);
        if (ending == kernels::Ending::kDone) return;
        // Relaxed: Team::run orders it, and the load below.
        finished.store(false, std::memory_order_relaxed);
        if (index == 0) halt(ending);
      } catch (...) {  // From the caller's interrupt callback, or a cancellation of its thread.
        supervisor.abandon();
        throw;
      }
    };
    if (launch.cores == 1) {
      job(0);
    } else {
      team_.run(launch.cores, job);
    }
    return finished.load(std::memory_order_relaxed);
  }

 private:
  // Less work than this does not repay waking a thread.
  static constexpr size_t kBytesPerThread = size_t{1} << 20;
  // Nor does less than this repay waiting for streamed stores to drain.
  static constexpr size_t kLeastStreamedBytes = size_t{256} << 10;

  struct alignas(kernels::kLineBytes) Line {};

  struct AwaitWorkers {
    [[nodiscard]] kernels::Step step(Core& /*core*/) const {
      // Acquire: pairs with the release in meet.
      const bool all = launch.ended.load(std::memory_order_acquire) == launch.cores - 1;
      return all ? kernels::Step::kDone : kernels::Step::kBlocked;
    }

    const Launch& launch;
  };

  // Only the leader looks out for lost peers and interrupts, so it stays until the workers have
  // ended. Its ending then stands for theirs too.
  static kernels::Ending meet(Core& core, Launch& launch, kernels::Ending ending) {
    using kernels::Ending;
    if (core.index() != 0) {
      if (ending == Ending::kTimedOut) launch.timed_out.store(true, std::memory_order_relaxed);
      // Release: pairs with the acquire in AwaitWorkers, and publishes `timed_out`.
      launch.ended.fetch_add(1, std::memory_order_release);
      Bell::fence();
      launch.bell->ring();
      return ending;
    }
    AwaitWorkers workers{launch};
    if (ending == Ending::kDone) ending = kernels::run(core, workers, INT64_MAX);
    return launch.timed_out.load(std::memory_order_relaxed) ? Ending::kTimedOut : ending;
  }

  [[nodiscard]] uint32_t threads_for(Batch batch) const {
    return std::clamp<size_t>(batch.cores != 0 ? batch.cores : batch.bytes / kBytesPerThread, 1,
                              budget_.threads);
  }

  Budget budget_;
  Bell& bell_;
  Transport* network_;
  Team team_;
  std::vector<Line> workspace_;
};

}  // namespace tilewire::cpu
