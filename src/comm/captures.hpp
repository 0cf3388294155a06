// The blocks that CUDA graphs use. A replay writes them again, so they stay out of the arena for as
// long as the graph lives, whatever the caller has freed.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "devices/cuda/card.hpp"
#include "transports/shm/arena.hpp"

namespace tilewire {

// One rank's. Not thread-safe.
class Captures {
 public:
  // A block that was freed earlier in this capture serves again, so a graph of many layers takes
  // no more than running them does.
  shm::Block allocate(cuda::Card& card, uint64_t capture, shm::Arena& arena, size_t bytes);
  // For a block that the captured call reads.
  void keep(cuda::Card& card, uint64_t capture, const shm::Block& block);

  // Whether a graph may still replay.
  [[nodiscard]] bool any();

  // Frees the blocks of all ranks' graphs that are gone. This may wait for the GPU.
  static void sweep();

 private:
  struct Held;

  std::shared_ptr<Held> held_by(cuda::Card& card, uint64_t capture);

  std::vector<std::weak_ptr<Held>> graphs_;
};

}  // namespace tilewire
