#include "scheduler/board.hpp"

#include <algorithm>
#include <ranges>

#include "tilewire/host/coherent.hpp"

namespace tilewire::scheduler {
namespace {

void wake(const Idler& idler) {
  if (idler.bell == nullptr) return;
  Bell::fence();
  idler.bell->ring();
}

}  // namespace

tw_task Board::submit(const tw_task_spec& spec, int64_t timeout_ns) {
  const std::scoped_lock lock(lock_);
  notice_break();
  if (graph_.halted()) throw graph_.halted()->apart().failure;
  last_visit_ = nullptr;
  const tw_task task = graph_.add(spec, timeout_ns);
  if (!idlers_.empty()) share_news(false, false);
  return task;
}

void Board::complete(tw_task handle, const char* failure) {
  const std::scoped_lock lock(lock_);
  Task* task = graph_.find(handle).get();
  if (task == nullptr || task->ended) reject("task {} has already ended", handle.number);
  // By number: a task's name goes with its release, which may be running now.
  if (!task->manual) reject("task {} was not submitted as manual", handle.number);
  if (task->completed != 0) reject("task {} has already been completed", handle.number);
  if (failure != nullptr) {
    troubled_.store(true, std::memory_order_relaxed);  // See troubled.
    graph_.fail(*task, [&] {
      return Failure(TW_TASK_FAILED, fmt::format("{} failed: {}", task->title(), failure));
    });
  }
  // Pairs with the acquires in Worker::await_completion and kernels::poll_counter.
  host::CoherentOps::release(&task->completed, 1);
  nudge_watcher();
}

void Board::close() {
  const std::scoped_lock lock(lock_);
  closed_.store(true, std::memory_order_relaxed);  // See halted.
  if (!graph_.halted()) halt({TW_ABORTED, "the scheduler was closed"});
}

void Board::halt(const Failure& cause) {
  graph_.halt(cause);
  nudge_watcher();
}

void Board::fail_for(Task& task, const char* reason) noexcept {
  fail(task, [&] {
    const std::string message = fmt::format("{} failed: {}", task.title(), reason);
    if (!health_.broken()) return Failure(TW_TASK_FAILED, message);
    const Failure cause = health_.cause();  // The caller must learn that only closing is left.
    return Failure(cause.status(), message, cause.origin());
  });
}

void Board::abandon(Task& task) {
  const std::scoped_lock lock(lock_);
  notice_break();
  if (const auto& halt = graph_.halted()) graph_.cancel(task, *halt);
}

// Whoever polls goes for a task next, so it rouses no one else for that.
void Board::resolve(std::span<Task* const> tasks) {
  const std::scoped_lock lock(lock_);
  for (Task* task : tasks) deferred_ -= graph_.resolve(*task) ? 1 : 0;
  rouse_callers();
}

Goal Board::goal(const tw_task* handle) {
  if (handle == nullptr) return {};
  const std::scoped_lock lock(lock_);
  return {graph_.find(*handle), *handle};
}

bool Board::met(const Goal& goal) {
  const std::scoped_lock lock(lock_);
  return goal.met(graph_);
}

bool Board::conclude(const Goal& goal, std::optional<Fault>& fault) {
  const std::scoped_lock lock(lock_);
  if (!goal.met(graph_)) return false;
  fault = goal.ref.task == nullptr ? graph_.report() : graph_.fault_of(goal.handle);
  if (fault && graph_.live() == 0) troubled_.store(false, std::memory_order_relaxed);
  return true;
}

Board::Progress Board::progress() {
  const std::scoped_lock lock(lock_);
  return {graph_.ended(), graph_.live(), deferred_ > 0};
}

bool Board::take_seat() {
  const std::scoped_lock lock(lock_);
  return !std::exchange(seat_taken_, true);
}

void Board::leave_seat() {
  const std::scoped_lock lock(lock_);
  seat_taken_ = false;
  const auto heir = std::ranges::find(idlers_, false, &Idler::works);
  if (heir != idlers_.end()) rouse(**heir);
  share_news(true, false);
}

bool Board::park(Idler& idler) {
  const std::scoped_lock lock(lock_);
  if (idler.goal != nullptr ? idler.goal->met(graph_) : dismissed()) return false;
  if (idler.works ? graph_.has_ready() : !seat_taken_) return false;
  idlers_.push_back(&idler);
  idler.bell = nullptr;
  idler.roused.store(false, std::memory_order_relaxed);  // See rouse.
  // A caller takes the watch over: it will run what becomes ready, and has it in its cache.
  idler.watches = idler.works && deferred_ > 0 && (watcher_ == nullptr || idler.goal != nullptr);
  if (idler.watches) {
    if (watcher_ != nullptr) rouse(*watcher_);
    watcher_ = &idler;
  }
  return true;
}

void Board::doze(Idler& idler, Bell& bell) {
  const std::scoped_lock lock(lock_);
  idler.bell = &bell;
}

void Board::unpark(Idler& idler) {
  const std::scoped_lock lock(lock_);
  remove(idler);
}

void Board::dismiss() {
  const std::scoped_lock lock(lock_);
  dismissed_.store(true, std::memory_order_relaxed);  // See dismissed.
  while (!idlers_.empty()) rouse(*idlers_.back());
}

// `leaving` says that this thread will not park next, and so cannot take the watch itself.
void Board::share_news(bool leaving, bool deferred) {
  rouse_callers();
  if (deferred) nudge_watcher();
  const bool unwatched = leaving && deferred_ > 0 && watcher_ == nullptr;
  if (!graph_.has_ready() && !unwatched) return;
  // One is enough, since it comes here in turn. The latest is the least likely to be asleep.
  const auto latest_first = std::views::reverse(idlers_);
  const auto found = std::ranges::find(latest_first, true, &Idler::works);
  if (found != latest_first.end()) rouse(**found);
}

void Board::rouse_callers() {
  for (size_t i = idlers_.size(); i-- > 0;) {
    if (const Goal* goal = idlers_[i]->goal; goal != nullptr && goal->met(graph_)) {
      rouse(*idlers_[i]);
    }
  }
}

void Board::rouse(Idler& idler) {
  remove(idler);
  // Relaxed: the idler takes the lock before it acts, and wake() orders this for a sleeper.
  idler.roused.store(true, std::memory_order_relaxed);
  wake(idler);
}

void Board::remove(Idler& idler) {
  std::erase(idlers_, &idler);
  if (watcher_ == &idler) watcher_ = nullptr;
}

void Board::nudge_watcher() {
  if (watcher_ != nullptr) wake(*watcher_);
}

}  // namespace tilewire::scheduler
