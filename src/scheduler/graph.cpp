#include "scheduler/graph.hpp"

#include <algorithm>
#include <atomic>
#include <span>

namespace tilewire::scheduler {
namespace {

uint32_t fresh_tag() {
  static std::atomic<uint32_t> graphs{0};
  return graphs.fetch_add(1, std::memory_order_relaxed) + 1;  // Relaxed: it only has to differ.
}

Failure cancellation(uint64_t number, std::string_view reason) {
  return {TW_TASK_FAILED, fmt::format("task {} was cancelled, because {}", number, reason)};
}

}  // namespace

Graph::Graph() : tag_(fresh_tag()) {}

TaskRef Graph::find(tw_task handle) const {
  if (handle.scheduler != tag_ || handle.slot >= tasks_.size() || handle.number - 1 >= submitted_) {
    reject("task {} is not one of this scheduler's", handle.number);
  }
  return {&tasks_[handle.slot], handle.number};
}

tw_task Graph::add(const tw_task_spec& spec, int64_t timeout_ns) {
  for (const tw_task& input : std::span(spec.after, spec.after_count)) {
    if (input.number != 0) static_cast<void>(find(input));
  }
  Task& task = tasks_.take();
  task.number = ++submitted_;
  task.edges = nullptr;
  task.set_fault(nullptr);
  task.pending = 0;
  task.manual = spec.manual != 0;
  task.ran = task.ended = false;
  task.function = spec.function;
  task.context = spec.context;
  task.release = spec.release;
  task.name = spec.name;
  task.timeout_ns = timeout_ns;
  task.completed = 0;
  try {
    link(task, spec);
  } catch (const std::bad_alloc&) {
    // Some of its edges exist, so it stays, as a failure that calls nothing.
    task.release = nullptr;
    cancel(task, no_memory_);
    if (task.pending == 0) make_ready(task);
    throw;
  }
  if (task.pending == 0) make_ready(task);
  return handle(task);
}

inline void Graph::follow(Task& task, Task& input) {
  if (input.ended) {
    cancel(task, *input.fault());
    return;
  }
  Edge* const newest = input.edges;
  if (&input == &task || (newest != nullptr && newest->dependant == &task)) return;
  Edge& edge = edges_.take();
  edge.dependant = &task;
  edge.next = newest == nullptr ? &edge : std::exchange(newest->next, &edge);
  input.edges = &edge;
  ++task.pending;
}

inline void Graph::link(Task& task, const tw_task_spec& spec) {
  for (const tw_task& input : std::span(spec.after, spec.after_count)) {
    if (input.number == 0) continue;
    if (Task& known = tasks_[input.slot]; known.number == input.number) {
      follow(task, known);
    } else if (!reported_.empty() && was_reported(input.number)) {
      fail(task, [&] {
        return cancellation(task.number, fmt::format("task {} had failed", input.number));
      });
    }
  }
  const TaskRef self{&task, task.number};
  const auto after = [&](Task& input) { follow(task, input); };
  // Writes come first, so that a task never stands for a writer as its own reader.
  for (const tw_span& span : std::span(spec.writes, spec.write_count)) {
    buffers_.write(span, self, after);
  }
  for (const tw_span& span : std::span(spec.reads, spec.read_count)) {
    buffers_.read(span, self, after);
  }
}

bool Graph::was_reported(uint64_t number) const {
  const auto run =
      std::ranges::lower_bound(reported_, number, {}, &std::pair<uint64_t, uint64_t>::second);
  return run != reported_.end() && run->first <= number;
}

std::optional<Fault> Graph::fault_of(tw_task handle) const {
  if (const Task* task = find(handle).get()) {
    const Fault& fault = *task->fault();
    if (fault.culprit.number == 0 || fault.culprit.number == handle.number) return fault.apart();
    return Fault{cancellation(handle.number, fault.failure.what()), fault.culprit};
  }
  if (!was_reported(handle.number)) return {};
  return Fault{{TW_TASK_FAILED, fmt::format("task {} failed or was cancelled, as an earlier wait "
                                            "for all tasks reported",
                                            handle.number)},
               handle};
}

std::optional<Fault> Graph::report() {
  if (first_fault_ == nullptr) return {};
  std::vector<uint64_t> numbers;
  for (const Task* task = failed_; task != nullptr; task = task->next) {
    numbers.push_back(task->number);
  }
  std::ranges::sort(numbers);
  for (const uint64_t number : numbers) {
    if (reported_.empty() || reported_.back().second + 1 < number) {
      reported_.emplace_back(number, number);
    }
    reported_.back().second = std::max(reported_.back().second, number);
  }
  Fault first = first_fault_->apart();
  first_fault_ = nullptr;
  while (failed_ != nullptr) vacate(*std::exchange(failed_, failed_->next));
  faults_.clear();
  return first;
}

}  // namespace tilewire::scheduler
