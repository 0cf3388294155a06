#include "comm/gpu.hpp"

#include <algorithm>
#include <array>
#include <new>
#include <utility>

#include "base/error.hpp"
#include "tilewire/kernels/control.hpp"

namespace tilewire {

namespace control = kernels::control;

Gpu::Gpu(Parts parts)
    : card_(std::move(parts.card)),
      link_(card_->map_arenas(parts.peers, parts.rank), parts.arena_bytes, parts.rank,
            parts.peers.size()),
      arena_(std::make_shared<shm::Arena>(card_,
                                          std::span(link_.direct(parts.rank, 0), parts.arena_bytes),
                                          control::bytes(link_.size()), parts.log)),
      record_(new (card_->pin(sizeof(cuda::Record) + ((link_.size() + 1) * control::kBodyBytes)))
                  cuda::Record{}),
      sms_(parts.sms),
      siblings_(std::move(parts.siblings)) {
  card_->clear(link_.direct(parts.rank, 0), control::bytes(link_.size()));
  card_->copy(link_.direct(parts.rank, control::kSequence), &parts.counter_start,
              sizeof(parts.counter_start));
  card_->finish_stream();  // Peers write here once this rank says that it has joined.
}

Gpu::~Gpu() { retire(); }

void Gpu::retire() noexcept {
  if (std::exchange(retired_, true)) return;
  // A graph that is replayed from now on must not reach for the peers.
  card_->retire(&link_.direct<cuda::Control>(link_.rank(), cuda::Control::kOffset)->halt,
                cuda::Halt{cuda::Cause::kDeparted, link_.rank()}.word());
  Captures::sweep();
}

cuda::Halt Gpu::halt() const {
  // Acquire: pairs with the release in cuda::Watch::tell_host.
  return cuda::Halt::of(__atomic_load_n(&record_->halt, __ATOMIC_ACQUIRE));
}

void Gpu::report_halt() const {
  const auto [cause, rank] = halt();
  const auto origin = static_cast<int>(rank);
  switch (cause) {
    case cuda::Cause::kNone:
      return;
    case cuda::Cause::kDisagreed:
      fail(TW_MISMATCH, "an enqueued call has failed; its thread's next call will say why");
    case cuda::Cause::kTimedOut:
      throw timeout_of(origin);
    case cuda::Cause::kDeparted:
      throw Failure(TW_PEER_LOST, fmt::format("rank {} has left or given up", origin), origin);
  }
}

void Gpu::set_stream(void* stream) {
  const std::scoped_lock lock(mutex_);
  card_->set_stream(stream);
}

bool Gpu::capturing() {
  const std::scoped_lock lock(mutex_);
  return card_->capture().has_value();
}

shm::Block Gpu::allocate(size_t bytes) {
  std::unique_lock lock(mutex_);
  if (const auto capture = card_->capture()) {
    return captures_.allocate(*card_, *capture, *arena_, bytes);
  }
  lock.unlock();
  Captures::sweep();
  return arena_->allocate(bytes);
}

void Gpu::use(const shm::Block& block) {
  const std::scoped_lock lock(mutex_);
  if (const auto capture = card_->capture()) captures_.keep(*card_, *capture, block);
}

shm::Block Gpu::upload(std::span<const std::byte> bytes) {
  if (capturing()) reject("this cannot be captured in a graph: do it before");
  shm::Block block = allocate(bytes.size());
  copy(block.data(), bytes.data(), bytes.size());
  return block;
}

void Gpu::check_holds(const char* name, uintptr_t begin, uintptr_t end) {
  if (arena_->offset_of(begin, end) || (card_->holds(begin) && card_->holds(end - 1))) return;
  reject("{} is not in the GPU's memory (cuda:{})", name, index());
}

void Gpu::launch(void* function, uint32_t blocks, size_t near_scratch, void** parameters) {
  const std::scoped_lock lock(mutex_);
  card_->launch(function, blocks, near_scratch, parameters);
}

template <class Work>
void Gpu::enqueue(Work work) {
  const std::scoped_lock lock(mutex_);
  work();
  if (!card_->capture()) card_->mark();
}

void Gpu::copy(void* target, const void* source, size_t bytes) {
  if (bytes != 0) enqueue([&] { card_->copy(target, source, bytes); });
}

void Gpu::clear(void* target, size_t bytes) {
  if (bytes != 0) enqueue([&] { card_->clear(target, bytes); });
}

void Gpu::restride(const tw_matrix& target, const tw_matrix& source) {
  std::array matrices{target, source};
  std::array<void*, 2> parameters{matrices.data(), &matrices[1]};
  const auto blocks = static_cast<uint32_t>(std::min<int64_t>(source.rows, sms_));
  enqueue([&] { card_->launch(function(cuda::Entry::kRestride), blocks, 0, parameters.data()); });
}

void Gpu::signal(tw_window_view window, uint32_t peer, uint32_t signal) {
  std::array<void*, 4> parameters{&link_, &window, &peer, &signal};
  enqueue([&] { card_->launch(function(cuda::Entry::kSignal), 1, 0, parameters.data()); });
}

void Gpu::mark() {
  const std::scoped_lock lock(mutex_);
  card_->mark();
}

bool Gpu::has_graphs() {
  Captures::sweep();
  const std::scoped_lock lock(mutex_);
  return captures_.any();
}

void Gpu::remember(uint64_t label, const Explainer& explainer) {
  const std::scoped_lock lock(mutex_);
  explainers_.try_emplace(label, explainer);
}

Gpu::Explainer Gpu::explainer(uint64_t label) {
  const std::scoped_lock lock(mutex_);
  return explainers_.at(label);
}

}  // namespace tilewire
