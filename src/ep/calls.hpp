// The host side of dispatch and combine: validate, allocate, launch.
#pragma once

#include <cstdint>
#include <memory>

#include "comm/collective.hpp"
#include "ep/layer.hpp"
#include "tilewire/kernels/guests.hpp"
#include "transports/shm/arena.hpp"

namespace tilewire::ep {

// What combine needs to know of a dispatch. Its arrays are in the arena, where peers read them.
struct Plan {
  std::shared_ptr<const Layer> layer;
  shm::Block block;     // The counts, then these:
  size_t round_at = 0;  // on a GPU, in place of `round`
  size_t routes_at = 0;
  size_t weights_at = 0;
  size_t parties_at = 0;  // only if the layer crosses hosts, as is the next
  shm::Block guests;      // their tables
  bool has_weights = false;
  uint32_t tokens = 0;
  uint32_t rows = 0;
  uint64_t round = 0;  // the same on every rank

  [[nodiscard]] int64_t* counts() const { return kernels::at<int64_t>(block.data(), 0); }
  [[nodiscard]] kernels::Party* parties() const {
    return kernels::at<kernels::Party>(block.data(), parties_at);
  }
  // How a kernel on a GPU is called for `signature`.
  [[nodiscard]] cuda::Call gpu_call(const Signature& signature) const {
    return {signature.hash(), kernels::at<uint64_t>(block.data(), round_at), !layer->enqueues()};
  }
};

// With room for its arrays, which hold nothing yet.
Plan allocate_plan(Communicator& comm, std::shared_ptr<const Layer> layer, uint32_t tokens,
                   bool has_weights);

// The last step of making a plan by other means than dispatch, once its arrays are filled.
void publish_plan(Collective& call, Plan& plan);

struct Dispatched {
  shm::Block rows;
  Plan plan;
};

Dispatched dispatch(Collective& call, std::shared_ptr<const Layer> layer, const tw_matrix* x,
                    const tw_matrix* expert_ids, const tw_matrix* weights);

void combine(Collective& call, Layer& layer, const Plan& plan, const tw_matrix* y,
             const tw_matrix* weights, const tw_matrix* out);

}  // namespace tilewire::ep
