#include "scheduler/kinds.hpp"

#include <utility>

namespace tilewire::scheduler {
namespace {

tw_condition as_given(const kernels::Condition& condition) {
  return {.kind = static_cast<int>(condition.kind - Kinds::kUsers) + TW_KIND_USER,
          .address = condition.address,
          .expected = condition.expected,
          .context = condition.context,
          .timeout_ms = condition.timeout_ns / kNsPerMs};
}

kernels::Condition make(uint32_t kind, const void* address, uint64_t expected, int64_t timeout_ns) {
  return {nullptr, address, expected, nullptr, nullptr, timeout_ns, kind, -1};
}

}  // namespace

Kinds::Kinds(const Communicator& comm, std::span<const tw_condition_kind> users) : comm_(comm) {
  for (const tw_condition_kind& kind : users) {
    if (kind.name == nullptr || kind.poll == nullptr) {
      reject("kinds[{}] needs a name and a poll", users_.size());
    }
    users_.push_back({kind.name, kind});
  }
}

kernels::Condition Kinds::plain(const tw_condition& condition, int64_t timeout_ns) const {
  if (condition.kind < 0 || std::cmp_greater(condition.kind, users_.size())) {
    reject("kind is {}, but the scheduler's kinds run from 0 to {}", condition.kind, users_.size());
  }
  const bool counter = condition.kind == TW_KIND_COUNTER;
  if (counter && (condition.address == nullptr ||
                  reinterpret_cast<uintptr_t>(condition.address) % sizeof(uint64_t) != 0)) {
    reject("a counter's address is {}, but must be that of an aligned 64-bit word",
           condition.address);
  }
  kernels::Condition made = make(counter ? kCounter : kUsers + condition.kind - TW_KIND_USER,
                                 condition.address, condition.expected, or_default(timeout_ns));
  made.context = condition.context;
  return made;
}

kernels::Condition Kinds::signal(std::shared_ptr<Window> window, int peer, int signal,
                                 uint64_t count, int64_t timeout_ns) const {
  if (peer == Window::kAnyPeer) reject("a task defers on one peer at a time: call once for each");
  const kernels::Window view = window->for_signal(comm_, peer, signal);
  kernels::Condition made =
      make(kSignal, view.counter(peer, signal), view.value_after(count), or_default(timeout_ns));
  made.peer = peer;
  made.context = new std::shared_ptr(std::move(window));
  return made;
}

void Kinds::retire_signal(const void* /*state*/, const kernels::Condition& condition) {
  delete static_cast<std::shared_ptr<Window>*>(condition.context);
}

kernels::Condition Kinds::copy(Event event, int64_t timeout_ns) const {
  if (event.comm().get() != &comm_) reject("the event belongs to another communicator");
  kernels::Condition made =
      make(kCopy, event.copy().record(), event.copy().value(), or_default(timeout_ns));
  made.doorbell = event.copy().doorbell();
  made.context = new Event(std::move(event));
  return made;
}

void Kinds::retire_copy(const void* /*state*/, const kernels::Condition& condition) {
  std::unique_ptr<Event>(static_cast<Event*>(condition.context))->retire();
}

kernels::Condition Kinds::call(Communicator& comm, const StartedCall& call,
                               int64_t timeout_ns) const {
  if (&comm != &comm_) reject("the pending call belongs to another communicator");
  comm.background().expect(call);
  return make(kCall, comm.background().ended_count(), call.number(), or_default(timeout_ns));
}

kernels::Condition Kinds::completion(Task& task) {
  return make(kCompletion, &task.completed, 1, task.timeout_ns);
}

kernels::Verdict Kinds::poll_user(const void* state, const kernels::Condition& condition,
                                  uint64_t& seen) {
  const tw_condition given = as_given(condition);
  const int verdict = static_cast<const User*>(state)->functions.poll(&given, &seen);
  if (verdict == 0) return kernels::Verdict::kPending;
  return verdict > 0 ? kernels::Verdict::kHeld : kernels::Verdict::kFailed;
}

void Kinds::retire_user(const void* state, const kernels::Condition& condition) {
  const tw_condition given = as_given(condition);
  if (const auto retire = static_cast<const User*>(state)->functions.retire) retire(&given);
}

std::string Kinds::name(const kernels::Condition& condition) const {
  switch (condition.kind) {
    case kCounter:
      return "counter";
    case kSignal:
      return fmt::format("signal from rank {}", condition.peer);
    case kCopy:
      return "copy";
    case kCall:
      return "started call";
    case kCompletion:
      return "completion";
    default:
      return users_[condition.kind - kUsers].name;
  }
}

}  // namespace tilewire::scheduler
