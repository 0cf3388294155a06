#include "scheduler/scheduler.hpp"

#include <algorithm>
#include <utility>

#include "comm/wait.hpp"
#include "scheduler/actors.hpp"
#include "scheduler/threads.hpp"
#include "scheduler/worker.hpp"

namespace tilewire::scheduler {
namespace {

std::shared_ptr<Crew> hire(const std::shared_ptr<Communicator>& comm, Board& board,
                           uint32_t workers, std::span<const tw_condition_kind> kinds) {
  if (comm->sim() != nullptr) return hire_actors(comm, board, kinds, workers);
  const uint32_t budget = comm->heritage().budget.threads;
  return std::make_shared<Threads>(comm, board, kinds,
                                   workers == 0 ? budget : std::min(workers, budget));
}

}  // namespace

Scheduler::Scheduler(const std::shared_ptr<Communicator>& comm, uint32_t workers,
                     std::span<const tw_condition_kind> kinds)
    : board_(comm->health()), default_timeout_ns_(comm->heritage().patience.timeout_ns) {
  if (comm->health().broken()) comm->check();
  crew_ = hire(comm, board_, workers, kinds);
}

Scheduler::~Scheduler() = default;

void Scheduler::check_outside() const {
  if (Shift::works_for(board_)) {
    reject("a task cannot wait for its own scheduler: submit a task that follows, or defer");
  }
}

void Scheduler::wait(const tw_task* task, int64_t timeout_ns, tw_task& culprit) {
  check_outside();
  std::unique_lock lock(crew_mutex_);
  const std::shared_ptr<Crew> crew = crew_;
  lock.unlock();
  if (!crew) fail(TW_ABORTED, "the scheduler was closed");

  const Goal goal = board_.goal(task);
  Wait wait(crew->comm(), {});  // The poller looks after the peers.
  std::optional<Fault> fault;
  // Another thread may add a task between the two, and that is no timeout.
  for (bool met = true; !board_.conclude(goal, fault);) {
    if (!met) {
      const Patience patience{timeout_ns != 0 ? timeout_ns : default_timeout_ns_};
      fail(TW_TIMEOUT, "rank {} timed out ({:g} s): {} not ended{}", crew->comm().rank(),
           patience.seconds(),
           task != nullptr ? fmt::format("task {} has", task->number)
                           : fmt::format("{} of the tasks have", board_.progress().live),
           wait.diagnosis());
    }
    met = crew->work_until(goal, timeout_ns, wait);
    if (wait.interrupted()) throw wait.give_up();
  }
  if (!fault) return;
  culprit = fault->culprit;
  throw Failure(fault->failure);
}

void Scheduler::close() {
  std::unique_lock lock(crew_mutex_);
  const std::shared_ptr<Crew> crew = std::move(crew_);
  lock.unlock();
  board_.close();
  crew->disband();
}

}  // namespace tilewire::scheduler
