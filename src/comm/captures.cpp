#include "comm/captures.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

namespace tilewire {

struct Captures::Held {
  uint64_t capture = 0;
  std::vector<shm::Block> made;
  std::vector<shm::Block> kept;

  std::shared_ptr<Held> by_graph;  // this, until it is swept
  Held* next_ended = nullptr;

  // The driver's thread may not free GPU memory, and a graph may outlive its communicator.
  static inline std::atomic<Held*> ended{nullptr};

  static void end(void* context) {
    auto* held = static_cast<Held*>(context);
    // Release: pairs with the acquire in sweep.
    while (!ended.compare_exchange_weak(held->next_ended, held, std::memory_order_release,
                                        std::memory_order_relaxed)) {
    }
  }
};

std::shared_ptr<Captures::Held> Captures::held_by(cuda::Card& card, uint64_t capture) {
  std::erase_if(graphs_, [](const auto& graph) { return graph.expired(); });
  for (const auto& graph : graphs_) {
    if (auto held = graph.lock(); held && held->capture == capture) return held;
  }
  graphs_.reserve(graphs_.size() + 1);
  auto held = std::make_shared<Held>();
  held->capture = capture;
  held->by_graph = held;
  card.follow_capture(Held::end, held.get());
  graphs_.push_back(held);
  return held;
}

shm::Block Captures::allocate(cuda::Card& card, uint64_t capture, shm::Arena& arena, size_t bytes) {
  const std::shared_ptr<Held> held = held_by(card, capture);
  const shm::Block* best = nullptr;
  for (const shm::Block& block : held->made) {
    // A small need must not take what a large one will want next.
    const bool suits = block.bytes() >= bytes && block.bytes() / 2 <= bytes + shm::kChunkBytes;
    if (suits && block.unique() && (best == nullptr || block.bytes() < best->bytes()))
      best = &block;
  }
  return best != nullptr ? *best : held->made.emplace_back(arena.allocate(bytes));
}

void Captures::keep(cuda::Card& card, uint64_t capture, const shm::Block& block) {
  const std::shared_ptr<Held> held = held_by(card, capture);
  const auto same = [&](const shm::Block& other) { return other.data() == block.data(); };
  if (std::ranges::none_of(held->made, same) && std::ranges::none_of(held->kept, same)) {
    held->kept.push_back(block);
  }
}

bool Captures::any() {
  return std::ranges::any_of(graphs_, [](const auto& graph) { return !graph.expired(); });
}

void Captures::sweep() {
  if (Held::ended.load(std::memory_order_relaxed) == nullptr) return;  // Relaxed: only a hint.
  // Acquire: pairs with the release in Held::end.
  for (Held* held = Held::ended.exchange(nullptr, std::memory_order_acquire); held != nullptr;) {
    const std::shared_ptr<Held> last = std::move(held->by_graph);
    held = held->next_ended;
  }
}

}  // namespace tilewire
