// tilewire's entries.
#include <atomic>

#include "harness/tasks/measure.hpp"

namespace tilewire::harness::tasks {
namespace {

class Submitter : public Contender {
 public:
  Submitter(const Comm& comm, int workers) : scheduler_(comm, workers) {}

  void enter(Workload& workload) override {
    jobs_.clear();
    for (int64_t task = 0; task < workload.tasks(); ++task) jobs_.push_back({&workload, task});
    tasks_.resize(jobs_.size());
  }

 protected:
  // Submits every task, with the dependencies that `describe(task, spec)` gives it.
  template <class Describe>
  void submit_all(Describe describe) {
    auto spec = sized<tw_task_spec>();
    spec.function = run_job;
    for (Job& job : jobs_) {
      spec.context = &job;
      describe(job.task, spec);
      throw_if_failed(tw_task_submit(scheduler_.handle(), &spec, &tasks_[job.task]));
    }
  }

  void submit_directly(const Workload& workload) {
    submit_all([&](int64_t task, tw_task_spec& spec) {
      const Inputs inputs = workload.inputs(task);
      spec.after = &tasks_[inputs.first];
      spec.after_count = inputs.last + 1 - inputs.first;
    });
  }

  [[nodiscard]] const Scheduler& scheduler() const { return scheduler_; }
  [[nodiscard]] tw_task handle(int64_t task) const { return tasks_[task]; }

 private:
  struct Job {
    Workload* workload;
    int64_t task;
  };

  static const char* run_job(void* context, tw_task /*self*/) {
    const auto [workload, task] = *static_cast<Job*>(context);
    if (!workload->defers(task)) {
      workload->run(task);
      return nullptr;
    }
    const Workload::Start start = workload->start(task);
    if (start.awaited == start.number) return nullptr;
    const tw_condition condition{TW_KIND_COUNTER, workload->started(), start.awaited, nullptr, 0};
    return tw_defer(&condition) == TW_OK ? nullptr : tw_last_error();
  }

  std::vector<Job> jobs_;
  std::vector<tw_task> tasks_;
  Scheduler scheduler_;
};

class Direct final : public Submitter {
 public:
  using Submitter::Submitter;

  void run(Workload& workload) override {
    submit_directly(workload);
    scheduler().wait();
  }
};

class Inferred final : public Submitter {
 public:
  using Submitter::Submitter;

  void run(Workload& workload) override {
    tw_span read{};
    tw_span written{};
    submit_all([&](int64_t task, tw_task_spec& spec) {
      const Inputs inputs = workload.inputs(task);
      read = {workload.cell(inputs.first), (inputs.last + 1 - inputs.first) * sizeof(uint64_t)};
      written = {workload.cell(task), sizeof(uint64_t)};
      spec.reads = &read;
      spec.read_count = read.data == written.data ? 0 : 1;
      spec.writes = &written;
      spec.write_count = 1;
    });
    scheduler().wait();
  }
};

// Waits for its own tasks only, while `waiting` others each defer on a word of their own.
class Joined final : public Submitter {
 public:
  Joined(const Comm& comm, int workers, int64_t waiting)
      : Submitter(comm, workers), words_(waiting) {}

  void enter(Workload& workload) override {
    Submitter::enter(workload);
    std::vector<bool> followed(workload.tasks());
    for (int64_t task = 0; task < workload.tasks(); ++task) {
      const Inputs inputs = workload.inputs(task);
      for (int64_t input = inputs.first; input <= inputs.last; ++input) followed[input] = true;
    }
    sinks_.clear();
    for (int64_t task = 0; task < workload.tasks(); ++task) {
      if (!followed[task]) sinks_.push_back(task);
    }

    ++turn_;
    for (uint64_t& word : words_) {
      scheduler().submit([this, &word] {
        defer(&word, turn_, std::chrono::hours(1));
        deferred_.fetch_add(1, std::memory_order_relaxed);  // Relaxed: it only counts.
      });
    }
    do {
      scheduler().wait(scheduler().submit([] {}));
    } while (deferred_.load(std::memory_order_relaxed) != turn_ * words_.size());
  }

  void run(Workload& workload) override {
    submit_directly(workload);
    inputs_.clear();
    for (const int64_t sink : sinks_) inputs_.push_back(handle(sink));
    auto spec = sized<tw_task_spec>();
    spec.after = inputs_.data();
    spec.after_count = inputs_.size();
    tw_task join{};
    throw_if_failed(tw_task_submit(scheduler().handle(), &spec, &join));
    scheduler().wait(join);
  }

  void leave() override {
    // Release: pairs with the acquire of the scheduler's poll.
    for (uint64_t& word : words_) std::atomic_ref(word).store(turn_, std::memory_order_release);
    scheduler().wait();
  }

 private:
  std::vector<int64_t> sinks_;
  std::vector<tw_task> inputs_;
  std::vector<uint64_t> words_;
  uint64_t turn_ = 0;
  std::atomic<uint64_t> deferred_{0};
};

}  // namespace

std::vector<Entrant> tilewire_entrants(const Comm& comm, int workers) {
  std::vector<Entrant> entrants;
  entrants.push_back({"direct", std::make_unique<Direct>(comm, workers)});
  entrants.push_back({"inferred", std::make_unique<Inferred>(comm, workers)});
  entrants.push_back({"alone", std::make_unique<Joined>(comm, workers, 0)});
  entrants.push_back({"beside", std::make_unique<Joined>(comm, workers, kWaitingTasks)});
  return entrants;
}

}  // namespace tilewire::harness::tasks
