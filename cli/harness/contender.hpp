// What the harness measures: one way to dispatch and combine.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tilewire.hpp>
#include <vector>

namespace tilewire::harness {

// What tilewire may do to rows that cross a link: as in tw_ep_options.
struct Wire {
  tw_wire format = TW_WIRE_NATIVE;
  bool group_scales = false;
  bool per_route = false;

  static constexpr std::array kNames{"native", "int8", "fp8"};
  [[nodiscard]] const char* name() const { return kNames.at(format); }
};

// The same on every rank.
struct Shape {
  int64_t tokens = 0;
  int64_t hidden = 0;
  int64_t top_k = 0;
  int64_t num_experts = 0;
  tw_dtype dtype = TW_FLOAT16;
  bool invariant = false;
  Wire wire;
  int hosts = 1;

  [[nodiscard]] size_t row_bytes() const { return hidden * tw_dtype_size(dtype); }
  [[nodiscard]] size_t slots() const { return tokens * top_k; }
  // Experts lie in contiguous blocks, and the first ranks take the remainder.
  [[nodiscard]] int64_t first_expert(int64_t rank, int64_t ranks) const {
    return (rank * (num_experts / ranks)) + std::min(rank, num_experts % ranks);
  }
};

// One rank's inputs, contiguous: x [tokens, hidden], the others [tokens, top_k].
struct Inputs {
  const std::byte* x;
  const int32_t* ids;
  const float* weights;
};

// What a dispatch brought: rows by local expert, source rank, token and slot.
struct Delivery {
  const std::byte* rows;
  const int64_t* counts;
};

struct MemoryUse {
  uint64_t grow_count;  // Requests to the system so far.
  uint64_t bytes;       // Held for results and for transit, in use or cached.
};

class Contender {
 public:
  Contender() = default;
  Contender(const Contender&) = delete;
  Contender& operator=(const Contender&) = delete;
  virtual ~Contender() = default;

  // Timed.
  virtual Delivery dispatch(const Inputs& inputs) = 0;
  virtual void combine(std::byte* out) = 0;

  // Where the experts write their answers, which combine reads.
  [[nodiscard]] virtual std::byte* answers() const = 0;
  // Untimed, before dispatch. Only the floor may plan here.
  virtual void prepare(const Inputs& /*inputs*/) {}
  [[nodiscard]] virtual std::optional<MemoryUse> memory() const { return {}; }
};

struct Setup {
  const Comm& world;
  Shape shape;
  size_t max_rows;  // The most that this rank receives in any round.
  // Ranks that share a core share its cache, so all their bytes count as a batch of row operations.
  size_t ranks_per_core;
  const std::vector<int>& hosts;  // by rank
};

struct Entrant {
  std::string name;
  // Collective.
  std::function<std::unique_ptr<Contender>(const Setup&)> make;
  // Holds every expert and receives only its own tokens.
  bool alone = false;
  std::optional<tw_wire> wire{};  // in place of the shape's
};

// tilewire, with the experts' answers in its shared memory.
Entrant tilewire_shared();
// tilewire, with the answers in the caller's own array.
Entrant tilewire_private();
// As tilewire_shared, with permission to quantise.
Entrant tilewire_int8();
// A plain loop over the same bytes, with no planning and no second rank.
Entrant memory_floor();

}  // namespace tilewire::harness
