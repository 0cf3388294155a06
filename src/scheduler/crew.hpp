// Whatever steps a scheduler's workers and its poller on a device.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "comm/communicator.hpp"
#include "comm/wait.hpp"
#include "scheduler/board.hpp"
#include "scheduler/kinds.hpp"

namespace tilewire::scheduler {

// When a caller stops waiting for its goal.
class Deadline {
 public:
  static constexpr int64_t kNever = INT64_MAX / 2;

  // A `timeout_ns` of 0 is the communicator's, and starts again whenever a task ends. It does not
  // run out while conditions wait, since they have deadlines of their own, which say more.
  Deadline(const Communicator& comm, Board& board, int64_t timeout_ns, int64_t now_ns)
      : board_(board),
        renews_(timeout_ns == 0),
        span_ns_(renews_ ? comm.heritage().patience.timeout_ns : timeout_ns),
        at_ns_(now_ns + span_ns_),
        ended_(renews_ ? board.progress().ended : 0) {}

  [[nodiscard]] int64_t at_ns() const { return at_ns_; }

  // `working` says that the caller has just run a task.
  [[nodiscard]] bool passed(int64_t now_ns, bool working) {
    if (now_ns < at_ns_) return false;
    if (!renews_) return true;
    const Board::Progress progress = board_.progress();
    const bool stalled = std::exchange(ended_, progress.ended) == progress.ended;
    if (stalled && !working && !progress.deferred) return true;
    at_ns_ = now_ns + span_ns_;
    return false;
  }

 private:
  Board& board_;
  bool renews_;
  int64_t span_ns_;
  int64_t at_ns_;
  uint64_t ended_;
};

class Crew {
 public:
  Crew(std::shared_ptr<Communicator> comm, Board& board, std::span<const tw_condition_kind> kinds)
      : comm_(std::move(comm)), board_(board), kinds_(*comm_, kinds) {}
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  virtual ~Crew() = default;

  [[nodiscard]] Communicator& comm() const { return *comm_; }

  // Has tasks run until `goal` is met. False if its Deadline or an interrupt came first.
  virtual bool work_until(const Goal& goal, int64_t timeout_ns, Wait& wait) = 0;
  // For a closed Board: returns when no task is left, and nothing of the crew's runs any more.
  virtual void disband() = 0;

 protected:
  [[nodiscard]] Board& board() const { return board_; }
  [[nodiscard]] const Kinds& kinds() const { return kinds_; }
  [[nodiscard]] uint64_t first_position() const { return comm_->heritage().settings.counter_start; }

 private:
  std::shared_ptr<Communicator> comm_;
  Board& board_;
  Kinds kinds_;
};

}  // namespace tilewire::scheduler
