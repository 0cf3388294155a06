// Many ranks of many cores on one thread: a seed decides whose kernel takes the next step. It gives
// the kernels more cores than the machine has, in orders that real threads seldom produce.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <list>
#include <random>
#include <vector>

#include "tilewire/host/coherent.hpp"
#include "tilewire/kernels/control.hpp"
#include "tilewire/kernels/link.hpp"
#include "tilewire/kernels/serial_ops.hpp"

namespace tilewire::test {

// Starts as garbage, as a device's memory does.
class Memory {
 public:
  explicit Memory(size_t bytes) : words_((bytes / sizeof(uint64_t)) + 1, 0xA5A5A5A5A5A5A5A5) {}
  char* data() { return reinterpret_cast<char*>(words_.data()); }

 private:
  std::vector<uint64_t> words_;
};

class ScheduledCore : public kernels::SerialOps, public host::CoherentOps {
 public:
  ScheduledCore(std::vector<uint64_t>& arrivals, uint32_t index, size_t scratch_bytes)
      : arrivals_(arrivals), index_(index), scratch_(scratch_bytes) {}

  [[nodiscard]] uint32_t index() const { return index_; }
  [[nodiscard]] uint32_t count() const { return arrivals_.size(); }
  void* scratch() { return scratch_.data(); }

  void arrive() { ++arrivals_[index_]; }
  [[nodiscard]] bool all_arrived() const {
    return std::ranges::min(arrivals_) == arrivals_[index_];
  }

 private:
  std::vector<uint64_t>& arrivals_;
  uint32_t index_;
  Memory scratch_;
};

class ScheduledWorld {
 public:
  // `cores` has each rank's number of cores.
  ScheduledWorld(const std::vector<uint32_t>& cores, size_t arena_bytes)
      : cores_(cores),
        stride_(arena_bytes),
        arenas_(arena_bytes * cores.size()),
        used_(cores.size(), kernels::control::bytes(cores.size())) {
    for (uint32_t rank = 0; rank < size(); ++rank) {
      std::fill_n(link(rank).direct(rank, 0), used_[rank], 0);
    }
  }

  [[nodiscard]] uint32_t size() const { return cores_.size(); }
  kernels::DirectLink link(uint32_t rank) { return {arenas_.data(), stride_, rank, size()}; }

  // An offset in `rank`'s arena.
  size_t allocate(uint32_t rank, size_t bytes) {
    const size_t offset = used_[rank];
    used_[rank] += kernels::round_up(bytes, kernels::kLineBytes);
    if (used_[rank] > stride_) throw std::bad_alloc();
    return offset;
  }

  // Runs the kernel on every core. `on_done(rank)` is what a rank's caller does as soon as its call
  // returns, while others go on. False if the cores deadlock.
  template <class Kernel, class OnDone>
  bool run(const std::vector<typename Kernel::Args>& args, std::mt19937& random, OnDone on_done) {
    struct Task {
      uint32_t rank;
      ScheduledCore* core;
      Kernel kernel;
      uint32_t speed;
      bool blocked = false;
    };
    std::deque<std::vector<uint64_t>> arrivals;
    std::deque<Memory> shared;
    std::deque<ScheduledCore> cores;
    std::list<Task> tasks;
    for (uint32_t rank = 0; rank < size(); ++rank) {
      const typename Kernel::Layout layout(args[rank], size());
      arrivals.emplace_back(cores_[rank]);
      shared.emplace_back(cores_[rank] * layout.shared_bytes);
      for (uint32_t index = 0; index < cores_[rank]; ++index) {
        ScheduledCore& core = cores.emplace_back(arrivals.back(), index, layout.scratch_bytes);
        tasks.push_back({rank, &core, Kernel(core, link(rank), args[rank], shared.back().data()),
                         1U << (random() % 5)});
      }
    }
    // A blocked step may still arrive or post, so it takes a few idle sweeps to prove a deadlock.
    for (int idle_sweeps = 0; !tasks.empty();) {
      const auto task = std::next(tasks.begin(), static_cast<ptrdiff_t>(random() % tasks.size()));
      if (random() % 16 >= task->speed) continue;
      const kernels::Step step = task->kernel.step(*task->core);
      task->blocked = step == kernels::Step::kBlocked;
      if (!task->blocked) idle_sweeps = 0;
      if (step == kernels::Step::kDone) {
        const uint32_t rank = task->rank;
        tasks.erase(task);
        if (std::ranges::count(tasks, rank, &Task::rank) == 0) on_done(rank);
      } else if (std::ranges::all_of(tasks, &Task::blocked)) {
        if (++idle_sweeps > 4) return false;
        for (Task& each : tasks) each.blocked = false;
      }
    }
    return true;
  }

 private:
  std::vector<uint32_t> cores_;
  size_t stride_;
  Memory arenas_;
  std::vector<size_t> used_;
};

}  // namespace tilewire::test
