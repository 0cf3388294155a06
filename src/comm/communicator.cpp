#include "comm/communicator.hpp"

#include <utility>

#include "comm/background.hpp"
#include "comm/traffic.hpp"
#include "comm/wait.hpp"
#include "devices/cpu/engine.hpp"
#include "devices/sim/engine.hpp"
#include "tilewire/kernels/control.hpp"

namespace tilewire {

Communicator::Communicator(Parts parts)
    : heritage_(std::move(parts.heritage)),
      topology_(std::move(parts.topology)),
      link_(parts.link),
      peer_mappings_(std::move(parts.peer_mappings)),
      arena_(std::move(parts.arena)),
      gpu_(std::move(parts.gpu)),
      network_(std::move(parts.network)),
      health_(link_, std::move(parts.lifelines), heritage_.settings,
              gpu_ ? gpu_->record().departed : nullptr),
      device_(heritage_.budget, link_.bell(link_.rank()), network_.get()),
      sim_(heritage_.world ? simulate(parts.identity) : nullptr),
      copies_(*this,
              [this] -> std::unique_ptr<CopyEngine> {
                if (sim_) return std::make_unique<sim::Engine>(*sim_);
                return std::make_unique<cpu::Engine>(heritage_.budget, link_.bell(link_.rank()));
              }),
      background_(std::make_unique<Background>(*this)) {
  *link_.direct<uint64_t>(link_.rank(), kernels::control::kSequence) =
      heritage_.settings.counter_start;
}

std::unique_ptr<sim::Device> Communicator::simulate(uint64_t identity) {
  const auto upset = [this] {
    health_.look();  // The watcher's news would come at no certain time.
    return health_.broken() ||
           (health_.peers_left() && health_.blame([](int /*peer*/, Health::Exit exit) {
             return exit != Health::Exit::kClosed;
           }));
  };
  const char* arenas = link_.direct(0, 0);
  return std::make_unique<sim::Device>(
      heritage_.world, sim::Owner{upset, [this](const Failure& fault) { health_.fail(fault); }},
      sim::Bytes(arenas, link_.direct(link_.size(), 0) - arenas), identity,
      heritage_.settings.sim_cores);
}

Communicator::~Communicator() {
  health_.leave();
  if (gpu_) gpu_->retire();
  if (copies_.try_close()) {
    // Release: pairs with the acquire in sweep. Every put holds this object, so all have landed.
    cpu::Core::release(link_.direct<uint64_t>(link_.rank(), kernels::control::kGone), 1);
  }
  sweep();
  for (const Retired& retired : retired_) retired.block.abandon();
  arena_->stop_caching();
}

void Communicator::check() {
  health_.look();
  health_.check([](int /*peer*/, Health::Exit exit) { return exit != Health::Exit::kClosed; });
}

void Communicator::abort() { health_.fail({TW_ABORTED, fmt::format("rank {} aborted", rank())}); }

void Communicator::deliver() {
  if (!network_ || health_.broken()) return;
  Wait wait(*this, [](int /*peer*/, Health::Exit /*exit*/) { return false; });
  try {
    Traffic(*this, wait).flush({0, link_.size()});
  } catch (const std::exception& error) {  // A peer that misses something will know.
    Log(heritage_.settings.log, rank())(LogLevel::kInfo, "leaving anyway: {}", error.what());
  }
}

void Communicator::require_host(const char* what) const {
  if (gpu_) fail(TW_UNSUPPORTED, "a CUDA communicator has no {}", what);
}

shm::Block Communicator::allocate(size_t bytes) {
  sweep();
  shm::Block block = take(bytes);
  // Checked afterwards: a call that fails breaks the communicator before it frees its blocks.
  if (health_.broken()) check();
  if (gpu_ && gpu_->halt().cause > cuda::Cause::kDisagreed) gpu_->report_halt();
  return block;
}

void Communicator::trim() {
  copies_.sweep();
  if (gpu_ && !gpu_->capturing()) Captures::sweep();
  sweep();
  arena_->trim();
}

void Communicator::retire(shm::Block block, std::function<bool(int)> done_with) {
  {
    const std::scoped_lock lock(retired_mutex_);
    retired_.push_back({std::move(block), std::move(done_with)});
    any_retired_.store(true, std::memory_order_relaxed);  // See sweep.
  }
  sweep();
}

void Communicator::sweep() {
  // Relaxed, here and below: a hint, and the mutex guards the list.
  if (!any_retired_.load(std::memory_order_relaxed)) return;
  const std::scoped_lock lock(retired_mutex_);
  std::erase_if(retired_, [this](const Retired& retired) {
    for (int peer = 0; peer < size(); ++peer) {
      // Acquire: pairs with the release in the destructor.
      const bool gone =
          cpu::Core::acquire(link_.direct<uint64_t>(peer, kernels::control::kGone)) != 0;
      if (!gone && !retired.done_with(peer)) return false;
    }
    return true;
  });
  any_retired_.store(!retired_.empty(), std::memory_order_relaxed);
}

}  // namespace tilewire
