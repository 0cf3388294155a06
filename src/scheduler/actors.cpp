#include "scheduler/actors.hpp"

#include <algorithm>
#include <deque>
#include <optional>
#include <string>

#include "scheduler/watch.hpp"
#include "scheduler/worker.hpp"

namespace tilewire::scheduler {
namespace {

using kernels::Step;

constexpr uint32_t kUsualWorkers = 4;
constexpr uint32_t kMostWorkers = 64;

// What a crew's cores share.
struct Site {
  Site(Communicator& own, Board& its_board, uint32_t cores)
      : comm(own),
        board(its_board),
        device(*own.sim()),
        cluster(device.world(), device.memory(), cores, 0) {}

  Communicator& comm;
  Board& board;
  sim::Device& device;
  sim::Cluster cluster;
  bool faulted = false;  // A core has stopped for good, so tasks may never end.
};

class OnCore : public sim::Actor {
 public:
  OnCore(const OnCore&) = delete;
  OnCore& operator=(const OnCore&) = delete;

  Step step() final {
    if (site_.faulted) return Step::kDone;
    try {
      Shift shift(site_.board);
      sim::Core core(processor_);
      const Step step = advance(core, shift);
      processor_.publish_debts();
      return step;
    } catch (const std::exception& error) {
      site_.faulted = true;
      fail(TW_DEVICE_FAULT, "rank {}'s {} {}", site_.comm.rank(), role_, error.what());
    }
  }

 protected:
  OnCore(Site& site, uint32_t index, const char* role)
      : site_(site), role_(role), processor_(site.cluster, index, 0) {}
  ~OnCore() = default;

  [[nodiscard]] Site& site() const { return site_; }

 private:
  virtual Step advance(sim::Core& core, Shift& shift) = 0;

  Site& site_;
  const char* role_;
  sim::Processor processor_;
};

class WorkerActor final : public OnCore {
 public:
  WorkerActor(Site& site, uint32_t index, const Kinds& kinds, uint64_t start)
      : OnCore(site, index, "worker"),
        worker_(site.board, kinds, start),
        part_(site.device.world(), *this, site.device.owner()) {}

  [[nodiscard]] kernels::ConditionList* list() const { return worker_.list(); }

 private:
  // Taking and running are two steps, so that the seed reorders tasks that nothing orders.
  Step advance(sim::Core& core, Shift& shift) override {
    if (task_ != nullptr) {
      worker_.run(core, shift, *std::exchange(task_, nullptr));
      return Step::kAdvanced;
    }
    task_ = worker_.take(core, [](const Graph& /*graph*/, bool /*shared*/) { return true; });
    return task_ != nullptr ? Step::kAdvanced : Step::kBlocked;
  }

  Worker worker_;
  Task* task_ = nullptr;
  sim::World::Part part_;
};

class PollerActor final : public OnCore {
 public:
  PollerActor(Site& site, const Kinds& kinds)
      : OnCore(site, 0, "poller"),
        kinds_(kinds),
        watch_(site.comm, site.board, kinds),
        part_(site.device.world(), *this, site.device.owner()) {}

  void add(kernels::ConditionList* list, uint64_t start) { watch_.add(list, start); }

  [[nodiscard]] int64_t alarm_ns() const override { return watch_.next_deadline_ns(); }
  [[nodiscard]] bool watches_host() const override {
    return std::ranges::any_of(watch_.waiting(), Kinds::is_hosts, &Waiting::condition);
  }
  [[nodiscard]] std::string wait() const override {
    const auto waiting = watch_.waiting();
    if (waiting.empty()) return {};
    const kernels::Condition& first = waiting.front().condition;
    return fmt::format(
        "in {} on {}, for {}{}", static_cast<const Task*>(first.task)->title(), kinds_.name(first),
        first.expected,
        waiting.size() == 1 ? "" : fmt::format(" (and {} more)", waiting.size() - 1));
  }

 private:
  using Waiting = Watch<sim::Core>::Waiting;

  Step advance(sim::Core& core, Shift& /*shift*/) override {
    site().comm.health().look();  // The watcher's thread would tell at a time that no seed fixes.
    return watch_.step(core, core.now_ns(), Watch<sim::Core>::kAll);
  }

  const Kinds& kinds_;
  Watch<sim::Core> watch_;
  sim::World::Part part_;
};

// Makes simulated time stop at a caller's deadline.
class Timer final : public sim::Actor {
 public:
  Timer(Site& site, int64_t timeout_ns)
      : world_(site.device.world()),
        deadline_(site.comm, site.board, timeout_ns, world_.now_ns()),
        part_(world_, *this, site.device.owner()) {}

  [[nodiscard]] bool expired() const { return expired_; }

  Step step() override {
    expired_ = deadline_.passed(world_.now_ns(), false);
    return expired_ ? Step::kDone : Step::kBlocked;
  }
  [[nodiscard]] int64_t alarm_ns() const override { return deadline_.at_ns(); }

 private:
  sim::World& world_;
  Deadline deadline_;
  bool expired_ = false;
  sim::World::Part part_;
};

// Tasks that are being cancelled end soon, and nothing may cut that short.
class Unstoppable final : public Supervisor {
 public:
  bool stopped(bool /*leader*/) override { return false; }
  void woke() override {}
  void abandon() override {}
};

class Actors final : public Crew {
 public:
  Actors(std::shared_ptr<Communicator> comm, Board& board, std::span<const tw_condition_kind> kinds,
         uint32_t workers)
      : Crew(std::move(comm), board, kinds),
        site_(this->comm(), board, workers + 1),
        poller_(std::in_place, site_, this->kinds()) {
    while (workers_.size() < workers) {
      workers_.emplace_back(site_, workers_.size() + 1, this->kinds(), first_position());
      poller_->add(workers_.back().list(), first_position());
    }
  }

  bool work_until(const Goal& goal, int64_t timeout_ns, Wait& wait) override {
    const sim::World::Lock lock(site_.device.world());
    Timer timer(site_, timeout_ns);
    run([&] { return timer.expired() || wait.interrupted() || board().met(goal); }, wait);
    if (site_.faulted) throw comm().health().cause();
    return !timer.expired();
  }

  void disband() override {
    const sim::World::Lock lock(site_.device.world());
    Unstoppable supervisor;
    run([&] { return board().met({}); }, supervisor);
    poller_.reset();
    workers_.clear();
  }

 private:
  // The simulation moves only with every rank inside it, so this enters only if it must.
  template <class Done>
  void run(Done done, Supervisor& supervisor) {
    const auto over = [&] { return site_.faulted || done(); };
    if (!over()) site_.device.world().run(over, site_.device.owner(), supervisor);
  }

  Site site_;
  std::optional<PollerActor> poller_;
  std::deque<WorkerActor> workers_;
};

}  // namespace

std::shared_ptr<Crew> hire_actors(const std::shared_ptr<Communicator>& comm, Board& board,
                                  std::span<const tw_condition_kind> kinds, uint32_t workers) {
  const sim::World::Lock lock(comm->sim()->world());
  return std::make_shared<Actors>(comm, board, kinds,
                                  workers == 0 ? kUsualWorkers : std::min(workers, kMostWorkers));
}

}  // namespace tilewire::scheduler
