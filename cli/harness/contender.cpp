#include "harness/contender.hpp"

#include <numeric>
#include <vector>

#include "harness/pages.hpp"

namespace tilewire::harness {
namespace {

tw_ep_options options_for(const Shape& shape) {
  auto options = ep_options(shape.num_experts, shape.hidden, shape.top_k, shape.dtype);
  options.invariant = shape.invariant ? 1 : 0;
  options.wire = shape.wire.format;
  options.group_scales = shape.wire.group_scales ? 1 : 0;
  options.per_route = shape.wire.per_route ? 1 : 0;
  return options;
}

class Tilewire final : public Contender {
 public:
  // A communicator of its own, so that no other contender shares its memory.
  Tilewire(const Setup& setup, bool shared)
      : shape_(setup.shape),
        comm_(setup.world.split(0)),
        ep_(comm_, options_for(shape_)),
        private_answers_(shared ? 0 : setup.max_rows * shape_.row_bytes()) {
    if (!shared) return;
    const uint64_t before = comm_.info().used_bytes;
    shared_answers_ = comm_.alloc(setup.max_rows * shape_.row_bytes());
    shared_answer_bytes_ = comm_.info().used_bytes - before;
  }

  Delivery dispatch(const Inputs& inputs) override {
    dispatched_ = {};  // Giving the last result back is part of a round's cost.
    dispatched_ =
        ep_.dispatch(tw_matrix_of(inputs.x, shape_.dtype, shape_.tokens, shape_.hidden),
                     tw_matrix_of(inputs.ids, TW_INT32, shape_.tokens, shape_.top_k),
                     tw_matrix_of(inputs.weights, TW_FLOAT32, shape_.tokens, shape_.top_k));
    return {dispatched_.buffer.data<std::byte>(), dispatched_.counts};
  }

  void combine(std::byte* out) override {
    ep_.combine(tw_matrix_of(answers(), shape_.dtype, dispatched_.rows.rows, shape_.hidden),
                dispatched_, tw_matrix_of(out, shape_.dtype, shape_.tokens, shape_.hidden));
  }

  [[nodiscard]] std::byte* answers() const override {
    return shared_answers_ ? shared_answers_.data<std::byte>() : private_answers_.data();
  }

  [[nodiscard]] std::optional<MemoryUse> memory() const override {
    const tw_comm_info info = comm_.info();
    return MemoryUse{info.grow_count, info.used_bytes + info.cached_bytes - shared_answer_bytes_};
  }

 private:
  Shape shape_;
  Comm comm_;
  ExpertParallel ep_;
  Pages private_answers_;
  Buffer shared_answers_;
  uint64_t shared_answer_bytes_ = 0;
  Dispatched dispatched_;
};

class Floor final : public Contender {
 public:
  explicit Floor(const Setup& setup)
      : shape_(setup.shape),
        ranks_per_core_(setup.ranks_per_core),
        rows_(setup.max_rows * shape_.row_bytes()),
        answers_(setup.max_rows * shape_.row_bytes()),
        counts_(shape_.num_experts),
        next_row_(shape_.num_experts),
        first_slot_(shape_.tokens + 1),
        targets_(shape_.slots()),
        terms_(shape_.slots()) {}

  void prepare(const Inputs& inputs) override {
    std::ranges::fill(counts_, 0);
    for (size_t slot = 0; slot < shape_.slots(); ++slot) {
      if (inputs.ids[slot] >= 0) ++counts_[inputs.ids[slot]];
    }
    std::exclusive_scan(counts_.begin(), counts_.end(), next_row_.begin(), int64_t{0});
    size_t used = 0;
    for (size_t slot = 0; slot < shape_.slots(); ++slot) {
      if (inputs.ids[slot] >= 0) {
        const size_t offset = next_row_[inputs.ids[slot]]++ * shape_.row_bytes();
        targets_[used] = rows_.data() + offset;
        terms_[used++] = {answers_.data() + offset, inputs.weights[slot], shape_.dtype};
      }
      first_slot_[(slot / shape_.top_k) + 1] = used;
    }
    batch_bytes_ = (shape_.tokens + used) * shape_.row_bytes() * ranks_per_core_;
  }

  Delivery dispatch(const Inputs& inputs) override {
    const size_t row_bytes = shape_.row_bytes();
    for (int64_t token = 0; token < shape_.tokens; ++token) {
      tw_rows_copy(targets_.data() + first_slot_[token], slots_of(token),
                   inputs.x + (token * row_bytes), row_bytes, batch_bytes_);
    }
    tw_rows_drain();
    return {rows_.data(), counts_.data()};
  }

  void combine(std::byte* out) override {
    const size_t row_bytes = shape_.row_bytes();
    for (int64_t token = 0; token < shape_.tokens;
         ++token) {  // Shorter rows in a rank's own cache lose more by a hint than they gain.
      const bool hint = row_bytes > 4096 && token + 1 < shape_.tokens;
      tw_rows_sum(out + (token * row_bytes), shape_.dtype, terms_.data() + first_slot_[token],
                  slots_of(token), shape_.hidden, batch_bytes_,
                  terms_.data() + first_slot_[token + 1], hint ? slots_of(token + 1) : 0);
    }
    tw_rows_drain();
  }

  [[nodiscard]] std::byte* answers() const override { return answers_.data(); }

 private:
  [[nodiscard]] size_t slots_of(int64_t token) const {
    return first_slot_[token + 1] - first_slot_[token];
  }

  Shape shape_;
  size_t ranks_per_core_;
  Pages rows_;
  Pages answers_;
  std::vector<int64_t> counts_;
  std::vector<int64_t> next_row_;
  std::vector<size_t> first_slot_;  // Each token's start in targets_ and terms_.
  std::vector<void*> targets_;
  std::vector<tw_term> terms_;
  size_t batch_bytes_ = 0;
};

}  // namespace

Entrant tilewire_shared() {
  return {"shared", [](const Setup& setup) { return std::make_unique<Tilewire>(setup, true); }};
}

Entrant tilewire_private() {
  return {"private", [](const Setup& setup) { return std::make_unique<Tilewire>(setup, false); }};
}

Entrant tilewire_int8() { return {"int8", tilewire_shared().make, false, TW_WIRE_INT8}; }

Entrant memory_floor() {
  return {"floor", [](const Setup& setup) { return std::make_unique<Floor>(setup); }, true};
}

}  // namespace tilewire::harness
