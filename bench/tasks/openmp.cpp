// OpenMP tasks, with `depend` and `detach`.
#include <omp.h>

#include "peers.hpp"

namespace tilewire::bench {
namespace {

using harness::tasks::Pattern;

class OpenMp final : public Contender {
 public:
  OpenMp(int threads, bool waves) : threads_(threads), waves_(waves) {}

  void enter(Workload& workload) override { meetings_.resize(workload); }

  void run(Workload& workload) override {
#pragma omp parallel num_threads(threads_) default(shared)
#pragma omp single
    for (int64_t task = 0; task < workload.tasks(); ++task) submit(&workload, task);
  }

 private:
  // Each task names no more cells than it needs.
  void submit(Workload* workload, int64_t task) {
    // Past 64 tasks for each thread, libgomp runs a task at once, and would block until its event.
    if ((waves_ || workload->defers(task)) && task % (2 * Workload::kWave) == 0) {
#pragma omp taskwait
    }
    [[maybe_unused]] uint64_t* out = workload->cell(task);
    const auto [first, last] = workload->inputs(task);
    [[maybe_unused]] uint64_t* in = workload->cell(first);
    if (workload->defers(task)) {
      submit_detached(workload, task);
    } else if (workload->pattern() == Pattern::kChain || last < first) {
#pragma omp task depend(inout : out[0]) default(firstprivate)
      workload->run(task);
    } else if (workload->pattern() != Pattern::kStencil) {
#pragma omp task depend(in : in[0]) default(firstprivate)
      workload->run(task);
    } else {
#pragma omp task depend(in : in[0], in[1], in[last - first]) \
    depend(out : out[0]) default(firstprivate)
      workload->run(task);
    }
  }

  void submit_detached(Workload* workload, int64_t task) {
    [[maybe_unused]] uint64_t* out = workload->cell(task);
    omp_event_handle_t event{};
#pragma omp task detach(event) depend(out : out[0]) firstprivate(workload, task)
    meetings_.start(*workload, task, event, [](uintptr_t ended) {
      omp_fulfill_event(static_cast<omp_event_handle_t>(ended));
    });
  }

  int threads_;
  bool waves_;
  Meetings meetings_;
};

}  // namespace

std::unique_ptr<Contender> openmp_tasks(int threads, bool waves) {
  return std::make_unique<OpenMp>(threads, waves);
}

}  // namespace tilewire::bench
