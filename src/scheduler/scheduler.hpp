// A graph of tasks, and the crew that runs it on its communicator's device.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>

#include "comm/communicator.hpp"
#include "scheduler/board.hpp"

namespace tilewire::scheduler {

class Crew;

class Scheduler {
 public:
  // `workers` of 0 means all of the rank's threads.
  Scheduler(const std::shared_ptr<Communicator>& comm, uint32_t workers,
            std::span<const tw_condition_kind> kinds);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  // A `timeout_ns` of 0 means the communicator's.
  tw_task submit(const tw_task_spec& spec, int64_t timeout_ns) {
    return board_.submit(spec, timeout_ns != 0 ? timeout_ns : default_timeout_ns_);
  }
  void complete(tw_task task, const char* failure) { board_.complete(task, failure); }
  // For all tasks if `task` is null. Sets `culprit` before it throws a task's failure.
  void wait(const tw_task* task, int64_t timeout_ns, tw_task& culprit);

  // Rejects a call from this scheduler's own tasks, which would wait for themselves.
  void check_outside() const;
  // Lets go of the threads and the communicator. What remains only refuses calls.
  void close();

 private:
  Board board_;
  int64_t default_timeout_ns_;
  std::mutex crew_mutex_;
  std::shared_ptr<Crew> crew_;  // Each caller that waits has a reference too.
};

}  // namespace tilewire::scheduler
