#include "scheduler/worker.hpp"

#include <utility>

#include "tilewire/host/coherent.hpp"

namespace tilewire::scheduler {
namespace {

// A task may wait for another scheduler, so shifts nest.
thread_local Shift* innermost = nullptr;

}  // namespace

Shift::Shift(const Board& board) : board_(board), outer_(std::exchange(innermost, this)) {}

Shift::~Shift() { innermost = outer_; }

bool Shift::any() { return innermost != nullptr; }

bool Shift::works_for(const Board& board) {
  const Shift* shift = innermost;
  while (shift != nullptr && &shift->board_ != &board) shift = shift->outer_;
  return shift != nullptr;
}

Worker::Worker(Board& board, const Kinds& kinds, uint64_t start)
    : board_(board),
      kinds_(kinds),
      list_(std::make_unique<kernels::ConditionList>()),
      writer_(list_.get(), start) {
  list_->posted = list_->taken = start;
}

Worker& Worker::current() {
  if (innermost == nullptr || innermost->running_ == nullptr) {
    reject("only a task's function can defer, on the thread that runs it");
  }
  return *innermost->running_;
}

void Worker::await_completion(Task& task) {
  // Pairs with the release in Board::complete.
  if (host::CoherentOps::acquire(&task.completed) != 0) return;
  try {
    defer([&](const Kinds&) { return Kinds::completion(task); });
  } catch (const std::bad_alloc&) {
    board_.fail_for(task, "the process is out of memory");
  }
}

// Until its first condition is posted, no other thread uses these fields.
void Worker::hand_over(Task& task) {
  task.ran = true;
  task.pending = unposted_.size();
  for (kernels::Condition& condition : unposted_) condition.task = &task;
  visit_.deferred = true;
}

}  // namespace tilewire::scheduler
