// An MoE layer's shape and placement, as one communicator's rank sees them.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "comm/collective.hpp"
#include "comm/communicator.hpp"
#include "tilewire/kernels/inbox.hpp"
#include "tilewire/kernels/routes.hpp"

namespace tilewire::ep {

class Courier;
class Crossing;

inline constexpr tw_dtype kDispatchedFp8 = TW_FP8_GROUPS;

struct Options {
  int64_t num_experts;
  int64_t hidden;
  int64_t top_k;
  tw_dtype dtype;
  tw_wire wire;
  bool invariant;
  int64_t max_tokens;
  const int32_t* placement;  // or null
  bool group_scales;
  bool per_route;
  bool fp8_dispatch;
};

class Layer {
 public:
  Layer(const std::shared_ptr<Communicator>& comm, const Options& options);
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;
  ~Layer();

  [[nodiscard]] const kernels::Layer& shape() const { return shape_; }
  // The same as dispatch moves it: with fp8_dispatch, a row is the bytes of a packed one.
  [[nodiscard]] kernels::Layer sent_shape() const;
  [[nodiscard]] bool fp8_dispatch() const { return fp8_dispatch_; }
  // Null if its tokens stay on one host.
  [[nodiscard]] const Crossing* crossing() const { return crossing_.get(); }
  // On a GPU, what holds the tables of shape().
  [[nodiscard]] const shm::Block& tables() const { return tables_; }
  // Whether its calls leave the GPU's stream running. Every dispatch then has room for capacity().
  [[nodiscard]] bool enqueues() const { return capacity_ != 0; }
  [[nodiscard]] uint32_t capacity() const { return capacity_; }
  [[nodiscard]] bool invariant() const { return invariant_; }
  [[nodiscard]] std::span<const int32_t> local_experts() const { return local_experts_; }
  [[nodiscard]] const Signature& dispatch_signature() const { return dispatch_signature_; }
  [[nodiscard]] const Signature& combine_signature() const { return combine_signature_; }

  // Whether a token has, on average, two experts or more on each peer.
  [[nodiscard]] bool gains_by_relay() const { return ranks_ > 1 && shape_.top_k >= 2 * ranks_; }
  // See kernels::InboxShape. Equal on all ranks.
  [[nodiscard]] size_t chunk_bytes() const { return chunk_bytes_; }
  [[nodiscard]] size_t inbox_bytes(uint32_t tokens) const {
    return kernels::InboxShape(shape_, invariant_, chunk_bytes_, ranks_).bytes(tokens);
  }

  // Fails unless this layer was made for `comm`.
  void check_owner(const std::shared_ptr<Communicator>& comm) const;
  // Fails if that many tokens a rank could overflow the 32-bit row numbers, or the capacity.
  void check_tokens(const char* name, int64_t tokens) const;

  // Whether the last combine needed the inboxes, and so the next one probably will. Only a
  // collective call touches it.
  bool expects_staging = false;
  // Made by the first plan from origins. Only a collective call touches it.
  std::shared_ptr<const Courier> courier;

 private:
  void seat(const std::vector<int32_t>& placement, int rank, int size);
  void move_to(Gpu& gpu);
  [[nodiscard]] size_t round_bytes(uint32_t tokens) const;

  std::weak_ptr<Communicator> comm_;
  uint32_t ranks_;
  bool invariant_;
  bool fp8_dispatch_;
  size_t chunk_bytes_;
  int64_t most_tokens_ = 0;
  uint32_t capacity_ = 0;
  kernels::Layer shape_{};
  shm::Block tables_;
  std::unique_ptr<const Crossing> crossing_;
  std::vector<kernels::Seat> seats_;
  std::vector<uint32_t> first_position_;
  std::vector<int32_t> local_experts_;
  Signature dispatch_signature_{""};
  Signature combine_signature_{""};
};

}  // namespace tilewire::ep
