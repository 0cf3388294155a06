// The schedulers that tilewire's is compared with.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "harness/tasks/measure.hpp"

namespace tilewire::bench {

using harness::tasks::Contender;
using harness::tasks::Workload;

// With `waves`, it waits after every few tasks, which keeps the lists of dependencies short.
std::unique_ptr<Contender> openmp_tasks(int threads, bool waves);

enum class Flow : uint8_t {
  kQueued,       // the default policy
  kLightweight,  // A node's body runs in its predecessor's task.
  kKept,         // The default policy, on a graph that is made once and only run again.
};
std::unique_ptr<Contender> tbb_flow_graph(int threads, Flow flow);

// Neither peer polls, so there a deferred task is ended by the one that it waits for. Of the two,
// whichever comes here second does that.
class Meetings {
 public:
  void resize(const Workload& workload) { places_ = std::vector<Place>(workload.deferring() + 1); }

  // Starts a task, and calls `end(token)` for each task that can now end. A token is never 0 or 1.
  template <class End>
  void start(Workload& workload, int64_t task, uintptr_t token, End end) {
    const Workload::Start start = workload.start(task);
    if ((start.number - 1) % Workload::kWave != 0) {
      if (const uintptr_t before = meet(start.number - 1, kStarted)) end(before);
    }
    if (start.awaited == start.number || meet(start.number, token) != 0) end(token);
  }

 private:
  using Place = std::atomic<uintptr_t>;
  static constexpr uintptr_t kStarted = 1;

  uintptr_t meet(uint64_t number, uintptr_t own) {
    // Pairs with the other task's exchange. The second leaves the place empty for the next round.
    const uintptr_t other = places_[number].exchange(own, std::memory_order_acq_rel);
    if (other != 0) places_[number].store(0, std::memory_order_relaxed);
    return other;
  }

  std::vector<Place> places_;
};

}  // namespace tilewire::bench
