#include "harness/measure.hpp"

#include <sched.h>

#include <algorithm>
#include <limits>
#include <memory>
#include <numeric>
#include <set>

#include "harness/failure.hpp"
#include "harness/gather.hpp"
#include "harness/machine.hpp"
#include "harness/pages.hpp"
#include "harness/percentile.hpp"
#include "harness/progress.hpp"
#include "harness/stopwatch.hpp"
#include "harness/together.hpp"
#include "harness/workload.hpp"

namespace tilewire::harness {
namespace {

constexpr size_t kCacheLine = 64;

// One round is too few to win the last-level cache back from another contender.
constexpr int64_t kLeadInRounds = 3;
constexpr int64_t kTurnRounds = 5;

struct Round {
  Interval dispatch;
  Interval combine;
};

// What one contender touches in a round, on all ranks: x, rows, answers and out.
double round_bytes(const Shape& shape, int ranks) {
  return 2.0 * ranks * static_cast<double>(shape.tokens + shape.slots()) *
         static_cast<double>(shape.row_bytes());
}

// Small shapes are noisy and cheap, so they get more.
int64_t default_rounds(const Shape& shape, int ranks) {
  const double slots = static_cast<double>(shape.slots()) * ranks;
  const double affordable = std::min(4e9 / round_bytes(shape, ranks), 2e6 / slots);
  return static_cast<int64_t>(std::clamp(affordable, 100.0, 2000.0));
}

void refuse_if_too_large(const Shape& shape, int ranks, size_t contenders) {
  // Every rank also keeps the routing of all ranks.
  const double routes = 8.0 * ranks * ranks * static_cast<double>(shape.slots());
  const double needed = (round_bytes(shape, ranks) + routes) * static_cast<double>(contenders);
  const auto available = static_cast<double>(machine().memory_bytes);
  if (needed > available) {
    fail("this shape needs {:.1f} GiB, but the machine has {:.1f}; lower --tokens or --hidden",
         needed / 0x1p30, available / 0x1p30);
  }
}

// Collective. At least 1.
size_t ranks_per_core(const Comm& world, const std::vector<int>& hosts) {
  cpu_set_t own{};
  sched_getaffinity(0, sizeof own, &own);
  cpu_set_t any{};
  const std::vector<cpu_set_t> all = gather_one(world, own);
  const int host = hosts[world.rank()];
  for (int rank = 0; rank < world.size(); ++rank) {
    if (hosts[rank] == host) CPU_OR(&any, &any, &all[rank]);
  }
  return std::max<size_t>(1, std::ranges::count(hosts, host) / std::max(1, CPU_COUNT(&any)));
}

// Collective. See Measurement.
double crossing_tokens(const Comm& world, const Problem& problem, const std::vector<int>& hosts,
                       uint64_t seed, int64_t batches) {
  const tw_comm_info info = world.info();
  if (info.hosts == 1) return 0;
  const Shape& shape = problem.shape;
  std::vector<int> host_of_expert;
  for (int rank = 0; rank < info.size; ++rank) {
    host_of_expert.resize(shape.first_expert(rank + 1, info.size), hosts[rank]);
  }
  Workload workload(shape, *problem.routing, seed, info.rank, info.size, /*alone=*/true);
  double pairs = 0;
  for (int64_t batch = 0; batch < batches; ++batch) {
    workload.select(batch);
    for (size_t start = 0; start < shape.slots(); start += shape.top_k) {
      std::set<int> reached{info.host};
      for (const int32_t id : std::span(workload.routes().ids).subspan(start, shape.top_k)) {
        if (id >= 0) reached.insert(host_of_expert[id]);
      }
      pairs += static_cast<double>(reached.size() - 1);
    }
  }
  const std::vector<double> all = gather_one(world, pairs);
  return std::accumulate(all.begin(), all.end(), 0.0) / static_cast<double>(batches) / info.hosts;
}

Shape shape_for(const Entrant& entrant, Shape shape) {
  shape.wire.format = entrant.wire.value_or(shape.wire.format);
  return shape;
}

// Pushes everything else out of the caches.
class CacheFlusher {
 public:
  explicit CacheFlusher(size_t bytes) : bytes_(bytes), pages_(bytes) {}

  void flush() const {
    const volatile std::byte* data = pages_.data();
    for (size_t i = 0; i < bytes_; i += kCacheLine) static_cast<void>(std::byte{data[i]});
  }

 private:
  size_t bytes_;
  Pages pages_;
};

// A contender with its own inputs, outputs and record.
class Lane {
 public:
  Lane(const Comm& world, const std::vector<int>& hosts, const Problem& problem,
       const Entrant& entrant, uint64_t seed, int64_t batches)
      : world_(world),
        hosts_(hosts),
        name_(entrant.name),
        shape_(shape_for(entrant, problem.shape)),
        workload_(shape_, *problem.routing, seed, world.rank(), world.size(), entrant.alone),
        x_(shape_.tokens * shape_.row_bytes()),
        out_(shape_.tokens * shape_.row_bytes()) {
    for (int64_t batch = 0; batch < batches; ++batch) {
      world.check();  // This loop can take seconds, and a lost peer should not wait for it.
      workload_.select(batch);
      max_rows_ = std::max(max_rows_, workload_.rows());
      max_visitors_ = std::max(max_visitors_, workload_.visitors());
    }
    contender_ = entrant.make({world, shape_, max_rows_, ranks_per_core(world, hosts), hosts});
  }

  Round play(int64_t batch, Stopwatch& stopwatch, const CacheFlusher& flusher) {
    flusher.flush();
    workload_.select(batch);
    workload_.write_tokens(x_.data());
    const Routes& routes = workload_.routes();
    const Inputs inputs{x_.data(), routes.ids.data(), routes.weights.data()};
    contender_->prepare(inputs);
    Round round{};
    round.dispatch = stopwatch.time([&] { delivery_ = contender_->dispatch(inputs); });
    flusher.flush();
    checked([&] { workload_.run_experts(delivery_, contender_->answers()); });
    round.combine = stopwatch.time([&] { contender_->combine(out_.data()); });
    count_allocations();
    return round;
  }

  void verify(bool everything) const {
    checked([&] { workload_.verify(delivery_, out_.data(), everything); });
  }

  void start_recording() { allocations_ = for_new_peaks_ = 0; }
  void record(const Round& round) { rounds_.push_back(round); }

  // Collective.
  [[nodiscard]] Score score(bool oversubscribed) const {
    const auto ranks = gather(world_, rounds_);
    const std::vector<double> dispatch = slowest_us(ranks, &Round::dispatch, oversubscribed);
    const std::vector<double> combine = slowest_us(ranks, &Round::combine, oversubscribed);
    std::vector<double> total(dispatch.size());
    std::ranges::transform(dispatch, combine, total.begin(), std::plus{});
    return {name_, summarise(dispatch), summarise(combine), summarise(total), memory_report()};
  }

 private:
  // A batch with more rows than any before it has to have more memory, and is no steady state.
  void count_allocations() {
    const uint64_t total = contender_->memory().value_or(MemoryUse{}).grow_count;
    (workload_.rows() > peak_rows_ ? for_new_peaks_ : allocations_) += total - grow_count_;
    grow_count_ = total;
    peak_rows_ = std::max(peak_rows_, workload_.rows());
  }

  template <class Check>
  void checked(const Check& check) const {
    together(world_, [&] {
      try {
        check();
      } catch (const std::runtime_error& error) {
        fail("wrong result from '{}': {}", name_, error.what());
      }
    });
  }

  // Ranks that share a core start their clocks only once they get it. So there, every rank's time
  // runs from the first start on its host, whose clock it shares.
  [[nodiscard]] std::vector<double> slowest_us(const std::vector<std::vector<Round>>& ranks,
                                               Interval Round::* call, bool oversubscribed) const {
    std::vector<double> times;
    for (size_t round = 0; round < ranks.front().size(); ++round) {
      std::vector first_starts(ranks.size(), std::numeric_limits<int64_t>::max());
      for (size_t rank = 0; rank < ranks.size(); ++rank) {
        int64_t& first = first_starts[hosts_[rank]];
        first = std::min(first, (ranks[rank][round].*call).start_ns);
      }
      int64_t slowest = 0;
      for (size_t rank = 0; rank < ranks.size(); ++rank) {
        const Interval& own = ranks[rank][round].*call;
        slowest = std::max(
            slowest, own.end_ns - (oversubscribed ? first_starts[hosts_[rank]] : own.start_ns));
      }
      times.push_back(static_cast<double>(slowest) / 1e3);
    }
    return times;
  }

  static Timing summarise(const std::vector<double>& times) {
    return {percentile(times, 50), percentile(times, 99)};
  }

  [[nodiscard]] std::optional<MemoryReport> memory_report() const {
    const std::optional<MemoryUse> use = contender_->memory();
    if (!use) return {};
    const MemoryReport own{
        .allocations = allocations_,
        .for_new_peaks = for_new_peaks_,
        .extra_bytes = use->bytes - std::min<uint64_t>(use->bytes, max_rows_ * shape_.row_bytes()),
        .allowed_bytes = (shape_.tokens + max_visitors_) * shape_.row_bytes()};
    const std::vector<MemoryReport> all = gather_one(world_, own);
    MemoryReport worst = std::ranges::max(all, {}, &MemoryReport::excess_bytes);
    worst.allocations = worst.for_new_peaks = 0;
    for (const MemoryReport& report : all) {
      worst.allocations += report.allocations;
      worst.for_new_peaks += report.for_new_peaks;
    }
    return worst;
  }

  const Comm& world_;
  const std::vector<int>& hosts_;  // by rank
  std::string name_;
  Shape shape_;
  Workload workload_;
  Pages x_;
  Pages out_;
  size_t max_rows_ = 0;
  size_t max_visitors_ = 0;
  std::unique_ptr<Contender> contender_;
  Delivery delivery_{};
  size_t peak_rows_ = 0;
  uint64_t grow_count_ = 0;
  uint64_t allocations_ = 0;
  uint64_t for_new_peaks_ = 0;
  std::vector<Round> rounds_;
};

}  // namespace

Measurement measure(const Comm& world, const Problem& problem, std::span<const Entrant> entrants,
                    const Method& method) {
  const tw_comm_info info = world.info();
  const Shape& shape = problem.shape;
  refuse_if_too_large(shape, info.size, entrants.size());
  const int64_t rounds = method.rounds.value_or(default_rounds(shape, info.size));
  const int64_t batches = method.warmup + rounds;
  Progress progress(info.rank == 0
                        ? fmt::format("{}, {} x {}, top-{} of {}", problem.name, shape.tokens,
                                      shape.hidden, shape.top_k, shape.num_experts)
                        : "",
                    batches);
  progress.show(0);

  const std::vector<int> hosts = gather_one(world, info.host);
  std::vector<Lane> lanes;
  lanes.reserve(entrants.size());
  for (const Entrant& entrant : entrants) {
    lanes.emplace_back(world, hosts, problem, entrant, method.seed, batches);
  }
  Stopwatch stopwatch(world);
  const size_t cache_bytes = machine().cache_bytes;
  const CacheFlusher flusher(method.cold ? 2 * cache_bytes : 0);
  // Untimed rounds start each turn, so that a contender finds the caches as it leaves them itself,
  // whoever ran before. Where nothing survives a round, they alternate round by round instead.
  const bool warm = lanes.size() > 1 && !method.cold &&
                    round_bytes(shape, info.size) < 4.0 * static_cast<double>(cache_bytes);
  const int64_t lead_in = warm ? kLeadInRounds : 0;
  const int64_t turn_rounds = warm ? kTurnRounds : 1;

  for (int64_t batch = 0; batch < method.warmup; ++batch) {
    progress.show(batch);
    for (Lane& lane : lanes) {
      lane.play(batch, stopwatch, flusher);
      lane.verify(/*everything=*/false);
    }
  }
  for (Lane& lane : lanes) lane.start_recording();
  std::vector<double> round_trips;
  const int64_t count = std::ssize(lanes);
  for (int64_t first = 0; first < rounds; first += turn_rounds) {
    progress.show(method.warmup + first);
    if (const auto ns = stopwatch.round_trip_ns()) round_trips.push_back(*ns);
    for (int64_t turn = 0; turn < count; ++turn) {
      const int64_t index = ((first / turn_rounds) + turn) % count;
      Lane& lane = lanes[index];
      for (int64_t round = first - lead_in; round < std::min(first + turn_rounds, rounds);
           ++round) {
        // All get the same batches, at different times, so none trains the branch predictor for the
        // next.
        const int64_t batch = (round + (lead_in * rounds) + (index * rounds / count)) % rounds;
        const Round times = lane.play(method.warmup + batch, stopwatch, flusher);
        if (round < first) continue;
        lane.verify(/*everything=*/round == rounds - 1);
        lane.record(times);
      }
    }
  }

  Measurement result{
      .routing = problem.name,
      .shape = shape,
      .ranks = info.size,
      .crossing_tokens = crossing_tokens(world, problem, hosts, method.seed, batches),
      .ranks_per_core = gather_one(world, ranks_per_core(world, hosts)).front(),
      .oversubscribed = oversubscribed(world),
      .cold = method.cold,
      .warmup = method.warmup,
      .rounds = rounds,
      .round_trip = {},
      .scores = {}};
  if (!round_trips.empty()) {
    const RoundTrip own = {percentile(round_trips, 50), percentile(round_trips, 5),
                           percentile(round_trips, 95)};
    result.round_trip = gather_one(world, own).front();
  }
  for (const Lane& lane : lanes) result.scores.push_back(lane.score(result.oversubscribed));
  return result;
}

}  // namespace tilewire::harness
