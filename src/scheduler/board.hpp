// The graph as threads share it: one lock, and who to wake for what. Nothing of the user's is
// called under that lock.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "base/bell.hpp"
#include "base/spin_lock.hpp"
#include "comm/health.hpp"
#include "scheduler/graph.hpp"
#include "tilewire/kernels/control.hpp"

namespace tilewire::scheduler {

// What a caller waits for: one task, or all.
struct Goal {
  [[nodiscard]] bool met(const Graph& graph) const {
    if (ref.task == nullptr) return graph.live() == 0;
    return ref.get() == nullptr || ref.task->ended;
  }

  TaskRef ref{};
  tw_task handle{};
};

// A thread with nothing to do. It watches its own line, and leaves the lock to those with work.
struct alignas(kernels::control::kSpacing) Idler {
  const Goal* goal = nullptr;  // if it is a caller
  bool works = true;           // False for a caller while another has the callers' seat.
  bool watches = false;        // It is the one idler that polls the conditions.
  Bell* bell = nullptr;        // where it may be asleep
  std::atomic<bool> roused{false};
};

class Board {
 public:
  // What a worker has done since its last visit, and what it learns at this one.
  struct Visit {
    Task* ended = nullptr;
    bool deferred = false;      // It has posted a task's conditions.
    bool any_deferred = false;  // There is something to poll.
  };

  struct Progress {
    uint64_t ended;
    uint64_t live;
    bool deferred;
  };

  // `health` is not used after close().
  explicit Board(Health& health) : health_(health) {}

  tw_task submit(const tw_task_spec& spec, int64_t timeout_ns);
  void complete(tw_task handle, const char* failure);
  void close();

  // Books a worker's visit, and gives it a ready task if `wants(graph, shared)`, where `shared`
  // says that another thread has been here since its last.
  template <class Wants>
  Task* next(Visit& visit, Wants wants) {
    const std::scoped_lock lock(lock_);
    const bool shared = std::exchange(last_visit_, &visit) != &visit;
    if (visit.ended != nullptr) graph_.end(*std::exchange(visit.ended, nullptr));
    const bool deferred = std::exchange(visit.deferred, false);
    deferred_ += deferred ? 1 : 0;
    visit.any_deferred = deferred_ > 0;
    notice_break();
    Task* task = wants(graph_, shared) && graph_.has_ready() ? &graph_.take() : nullptr;
    if (!idlers_.empty()) share_news(task != nullptr, deferred);
    return task;
  }

  [[nodiscard]] tw_task handle(const Task& task) const { return graph_.handle(task); }

  template <class Describe>
  void fail(Task& task, Describe describe) noexcept {
    const std::scoped_lock lock(lock_);
    troubled_.store(true, std::memory_order_relaxed);  // See troubled.
    graph_.fail(task, describe);
  }
  // For a function that returned `reason`.
  void fail_for(Task& task, const char* reason) noexcept;
  // For a task whose condition was given up, because it has failed or the graph has halted.
  void abandon(Task& task);
  // One condition of each has ended.
  void resolve(std::span<Task* const> tasks);

  // Hints for the poller: that some task may have failed, and that all have. Relaxed: it looks
  // again after each change, and abandon() takes the lock.
  [[nodiscard]] bool troubled() const {
    return troubled_.load(std::memory_order_relaxed) || halted();
  }
  [[nodiscard]] bool halted() const {
    return closed_.load(std::memory_order_relaxed) || health_.broken();
  }

  [[nodiscard]] Goal goal(const tw_task* handle);
  [[nodiscard]] bool met(const Goal& goal);
  // False if the goal is not met. Otherwise stores its fault, if it has one.
  [[nodiscard]] bool conclude(const Goal& goal, std::optional<Fault>& fault);
  [[nodiscard]] Progress progress();

  // One caller at a time works, so that the workers never outnumber the budget.
  [[nodiscard]] bool take_seat();
  void leave_seat();

  // False if it has something to do after all. Otherwise unpark() must follow.
  [[nodiscard]] bool park(Idler& idler);
  // It listens to `bell`, and will look once more before it sleeps.
  void doze(Idler& idler, Bell& bell);
  void unpark(Idler& idler);
  // Rouses every idler, now and for good.
  void dismiss();
  [[nodiscard]] bool dismissed() const {
    return dismissed_.load(std::memory_order_relaxed);  // Relaxed: park() looks under the lock.
  }

 private:
  // All of these need the lock.
  void notice_break() {
    if (!graph_.halted() && health_.broken()) halt(health_.cause());
  }
  void halt(const Failure& cause);
  void share_news(bool leaving, bool deferred);
  void rouse_callers();
  void rouse(Idler& idler);
  void remove(Idler& idler);
  void nudge_watcher();

  alignas(kernels::control::kSpacing) SpinLock lock_;
  const Visit* last_visit_ = nullptr;
  // Tasks that wait for conditions. Below 0 while the poller is ahead of a worker's next visit.
  int64_t deferred_ = 0;
  std::vector<Idler*> idlers_;
  Idler* watcher_ = nullptr;
  bool seat_taken_ = false;
  Graph graph_;

  alignas(kernels::control::kSpacing) Health& health_;
  std::atomic<bool> troubled_{false};
  std::atomic<bool> closed_{false};
  std::atomic<bool> dismissed_{false};
};

}  // namespace tilewire::scheduler
