#include "comm/queue_pairs.hpp"

#include <array>
#include <deque>
#include <optional>

#include "comm/communicator.hpp"
#include "comm/cpu_queue.hpp"
#include "devices/sim/fabric.hpp"

namespace tilewire {

struct QueuePairs::State {
  explicit State(Communicator& comm)
      : routes{comm.link(), comm.network(),
               [&comm](const Failure& fault) { comm.health().fail(fault); }} {}

  CpuQueue::Routes routes;
  std::deque<CpuQueue> queues;
  std::array<kernels::QueueView, kMost> views{};
};

QueuePairs::QueuePairs(Communicator& comm) : comm_(comm) {}

QueuePairs::~QueuePairs() = default;

tw_queue_view QueuePairs::view(uint32_t count) {
  if (count < 1 || count > kMost) reject("count is {}, but must be 1 to {}", count, kMost);
  // Acquire: pairs with the release in grow.
  if (count_.load(std::memory_order_acquire) < count) grow(count);
  return {state_->views.data(), count, comm_.sim() != nullptr ? sim::Queue::kWholeBytes : 0};
}

void QueuePairs::grow(uint32_t count) {
  comm_.require_host("queue pairs");
  // A task on sim holds the World's Lock already, so that comes first.
  sim::Device* sim = comm_.sim();
  std::optional<sim::World::Lock> world;
  if (sim != nullptr) world.emplace(sim->world());
  const std::scoped_lock lock(mutex_);
  if (!state_) state_ = std::make_unique<State>(comm_);
  const uint64_t position = comm_.heritage().settings.counter_start;
  // Relaxed: the mutex orders it.
  for (uint32_t index = count_.load(std::memory_order_relaxed); index < count; ++index) {
    state_->views.at(index) =
        sim != nullptr ? sim->fabric().add(comm_.link().rank(), comm_.link().size(), position)
                       : state_->queues.emplace_back(state_->routes, position).view();
    count_.store(index + 1, std::memory_order_release);  // Pairs with the acquire in view.
  }
}

}  // namespace tilewire
