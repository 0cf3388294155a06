#include "copy/measure.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <future>
#include <numeric>
#include <span>
#include <string_view>
#include <thread>
#include <tilewire.hpp>
#include <tilewire/host/coherent.hpp>
#include <tilewire/kernels/copy.hpp>
#include <tilewire/kernels/serial_ops.hpp>

#include "harness/failure.hpp"
#include "harness/machine.hpp"
#include "harness/pages.hpp"
#include "harness/percentile.hpp"
#include "harness/progress.hpp"
#include "harness/random.hpp"
#include "topology.hpp"

namespace tilewire::cli {
namespace {

using harness::percentile;
using Clock = std::chrono::steady_clock;
using Nanoseconds = std::chrono::duration<double, std::nano>;
using Samples = std::vector<double>;

template <class Call>
double time_ns(const Call& call) {
  const auto start = Clock::now();
  call();
  return Nanoseconds(Clock::now() - start).count();
}

void let_the_engine_sleep() { std::this_thread::sleep_for(std::chrono::milliseconds(5)); }

// Sources whose every word differs from pass to pass, and their targets.
class Buffers {
 public:
  explicit Buffers(size_t bytes) : source_(bytes), target_(bytes) {}

  [[nodiscard]] kernels::Copy copy(size_t offset, size_t bytes) const {
    return {target_.data() + offset, source_.data() + offset, bytes};
  }

  void rewrite(std::span<const kernels::Copy> copies) {
    for (const kernels::Copy& copy : copies) {
      auto* words = static_cast<uint64_t*>(const_cast<void*>(copy.source));
      std::iota(words, words + (copy.bytes / sizeof(uint64_t)), next_word_);
      next_word_ += copy.bytes;
    }
  }

  static void verify(std::span<const kernels::Copy> copies) {
    for (const kernels::Copy& copy : copies) {
      if (std::memcmp(copy.target, copy.source, copy.bytes) != 0) {
        harness::fail("wrong result from a copy of {} bytes", copy.bytes);
      }
    }
  }

 private:
  harness::Pages source_;
  harness::Pages target_;
  uint64_t next_word_ = 1;
};

tw_transfer transfer_of(const kernels::Copy& copy) {
  return {tw_at_address(copy.target), tw_at_address(copy.source), copy.bytes};
}

// The submitter's core, and the next one for the engine.
class Cores {
 public:
  [[nodiscard]] bool two() const { return topology_.count(HWLOC_OBJ_PU) > 1; }
  void take(int which) const {
    topology_.bind(which, std::max(2, topology_.count(HWLOC_OBJ_CORE)));
  }

  // One word that the two cores take turns to write. The engine must be asleep.
  [[nodiscard]] double round_trip_ns() const {
    constexpr uint64_t kUntimed = 100;
    constexpr uint64_t kTimed = 1000;
    struct alignas(2 * kernels::kLineBytes) {
      std::atomic<uint64_t> value{0};
    } line;
    // Relaxed: the word publishes nothing else.
    const auto pass = [&line](uint64_t first, uint64_t trips) {
      for (uint64_t seen = first; seen < first + (2 * trips); seen += 2) {
        while (line.value.load(std::memory_order_relaxed) != seen) {
        }
        line.value.store(seen + 1, std::memory_order_relaxed);
      }
    };
    take(1);  // A thread starts with its maker's cores.
    // Not a jthread, which needs a newer libstdc++ than any manylinux wheel may.
    const auto partner = std::async(std::launch::async, pass, 1, kUntimed + kTimed);
    take(0);
    pass(0, kUntimed);
    const double trip_ns = time_ns([&] { pass(2 * kUntimed, kTimed); }) / kTimed;
    partner.wait();
    return trip_ns;
  }

 private:
  Topology topology_;
};

// One row of small copies. A pass copies lines in a shuffled order, which no prefetcher can follow.
class SmallTrial {
 public:
  SmallTrial(const Comm& comm, bool from_kernel, size_t batch)
      : comm_(comm),
        view_(comm.start_copy_engine().view),
        from_kernel_(from_kernel),
        batch_(batch) {
    harness::Random random({batch});
    for (size_t i = 0; i < kCopies; ++i) {
      copies_.push_back(buffers_.copy(i * kSpacing, kSmallCopyBytes));
      std::swap(copies_[i], copies_[random.below(i + 1)]);
    }
    std::ranges::transform(copies_, std::back_inserter(transfers_), transfer_of);
  }

  void take_turn(std::optional<double> round_trip_ns) {
    constexpr int kUntimed = 2;
    constexpr int kTimed = 5;
    Samples turn;
    for (int pass = 0; pass < kUntimed + kTimed; ++pass) {
      buffers_.rewrite(copies_);
      const double ns = time_ns([this] { from_kernel_ ? kernel_pass() : host_pass(); });
      Buffers::verify(copies_);
      if (pass >= kUntimed) turn.push_back(ns / kCopies);
    }
    ns_.insert(ns_.end(), turn.begin(), turn.end());
    if (round_trip_ns) ratios_.push_back(percentile(turn, 50) / *round_trip_ns);
  }

  [[nodiscard]] SmallCopies result() const {
    return {from_kernel_ ? "kernel" : "host",
            batch_,
            percentile(ns_, 50),
            percentile(ns_, 99),
            ratios_.empty() ? std::nullopt : std::optional(percentile(ratios_, 50)),
            ratios_};
  }

 private:
  static constexpr size_t kCopies = 256;
  static constexpr size_t kSpacing = 4 * kernels::kLineBytes;

  void host_pass() const {
    for (size_t i = 0; i < kCopies; i += batch_) comm_.copy(&transfers_[i], batch_).wait();
  }

  void kernel_pass() const {
    struct Core : kernels::SerialOps, host::CoherentOps {
    } core;
    const kernels::CopyChannel channel(view_, 0);
    for (size_t i = 0; i < kCopies; i += batch_) {
      kernels::CopyEvent event;
      while (!channel.submit(core, &copies_[i], batch_, event)) {
      }
      while (!event.done(core)) {
      }
    }
  }

  const Comm& comm_;
  tw_copy_view view_;
  bool from_kernel_;
  size_t batch_;
  Buffers buffers_{kCopies * kSpacing};
  std::vector<kernels::Copy> copies_;
  std::vector<tw_transfer> transfers_;
  Samples ns_;
  Samples ratios_;
};

// One row of large copies. A pass rewrites `count` sources and then copies each.
class LargeTrial {
 public:
  LargeTrial(const Comm& comm, Buffers& buffers, Start start, size_t bytes, size_t count = 1)
      : comm_(comm), buffers_(buffers), start_(start) {
    for (size_t i = 0; i < count; ++i) copies_.push_back(buffers.copy(i * bytes, bytes));
  }

  void take_turn() {
    const double plain = median_of_passes([](const kernels::Copy& copy) {
      return time_ns([&] { std::memcpy(copy.target, copy.source, copy.bytes); });
    });
    const double engine = median_of_passes(
        [this](const kernels::Copy& copy) { return time_ns([&] { submit(copy).wait(); }); });
    const double busy = median_of_passes(
        [&](const kernels::Copy& copy) { return time_in_library(copy, kWorkShare * engine); });
    free_shares_.push_back(std::max(0.0, 1 - (busy / engine)));
    memcpy_ns_.push_back(plain);
    engine_ns_.push_back(engine);
    ratios_.push_back(plain / engine);
  }

  [[nodiscard]] LargeCopies result() const {
    const size_t bytes = copies_.front().bytes;
    return {bytes,
            start_,
            static_cast<double>(bytes) / percentile(memcpy_ns_, 50),
            static_cast<double>(bytes) / percentile(engine_ns_, 50),
            percentile(ratios_, 50),
            percentile(free_shares_, 50),
            ratios_};
  }

 private:
  // Where the caches matter, a first pass leaves them as this way of copying does.
  template <class Time>
  double median_of_passes(const Time& time) {
    const int passes = start_ == Start::kWritten ? 4 : 1;
    Samples ns;
    for (int pass = 0; pass < passes; ++pass) {
      if (pass == 1) ns.clear();
      if (start_ == Start::kAsleep) let_the_engine_sleep();
      buffers_.rewrite(copies_);
      for (const kernels::Copy& copy : copies_) ns.push_back(time(copy));
      Buffers::verify(copies_);
    }
    return percentile(ns, 50);
  }

  [[nodiscard]] Event submit(const kernels::Copy& copy) const {
    return comm_.copy(copy.target, copy.source, copy.bytes);
  }

  // What a copy costs a submitter that has `work_ns` of its own work to do before it waits.
  [[nodiscard]] double time_in_library(const kernels::Copy& copy, double work_ns) const {
    Event event;
    const double submitting_ns = time_ns([&] { event = submit(copy); });
    const auto until = Clock::now() + Nanoseconds(work_ns);
    while (Clock::now() < until) {
    }
    return submitting_ns + time_ns([&] { Event(std::move(event)).wait(); });
  }

  // Of a copy's median time: enough that most copies end meanwhile, if the engine has a core.
  static constexpr double kWorkShare = 1.25;

  const Comm& comm_;
  Buffers& buffers_;
  Start start_;
  std::vector<kernels::Copy> copies_;
  Samples memcpy_ns_;
  Samples engine_ns_;
  Samples ratios_;
  Samples free_shares_;
};

}  // namespace

CopyMeasurement measure_copies(int64_t turns, const std::vector<size_t>& large_bytes) {
  const Comm comm = init();
  if (comm.size() != 1) harness::fail("bench copy runs alone, not as {} ranks", comm.size());
  if (comm.info().device != std::string_view("cpu")) {
    harness::fail("bench copy times the CPU's engine, but the device is {}", comm.info().device);
  }
  const Cores cores;
  cores.take(1);  // The engine's thread starts with its maker's cores.
  const tw_copy_engine_info engine = comm.start_copy_engine();
  cores.take(0);

  std::vector<SmallTrial> small;
  for (const bool from_kernel : {false, true}) {
    for (const size_t batch : {1, 16}) small.emplace_back(comm, from_kernel, batch);
  }
  const size_t cold_bytes = 2 * harness::machine().cache_bytes;
  Buffers buffers(cold_bytes + std::ranges::max(large_bytes));
  std::vector<LargeTrial> large;
  for (const size_t bytes : large_bytes) {
    large.emplace_back(comm, buffers, Start::kWritten, bytes);
    if (bytes >= cold_bytes) continue;
    large.emplace_back(comm, buffers, Start::kCold, bytes, (cold_bytes / bytes) + 1);
  }
  large.emplace_back(comm, buffers, Start::kAsleep, std::ranges::min(large_bytes));

  Samples round_trips;
  harness::Progress progress("copy", turns);
  for (int64_t turn = 0; turn < turns; ++turn) {
    progress.show(turn);
    std::optional<double> round_trip_ns;
    if (cores.two()) {
      let_the_engine_sleep();
      round_trip_ns = round_trips.emplace_back(cores.round_trip_ns());
    }
    for (SmallTrial& trial : small) trial.take_turn(round_trip_ns);
    for (LargeTrial& trial : large) trial.take_turn();
  }

  CopyMeasurement result{engine.engine, engine.reason, turns, {}, {}, {}};
  if (cores.two()) {
    result.round_trip = {percentile(round_trips, 50), percentile(round_trips, 5),
                         percentile(round_trips, 95), round_trips};
  }
  for (const SmallTrial& trial : small) result.small.push_back(trial.result());
  for (const LargeTrial& trial : large) result.large.push_back(trial.result());
  return result;
}

}  // namespace tilewire::cli
