// What a rank shows its host in a combine: its experts' output, and its tokens' routes and weights.
#pragma once

#include "tilewire/kernels/control.hpp"
#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/lanes.hpp"
#include "tilewire/kernels/routes.hpp"

namespace tilewire::kernels {

// In place of an offset: the thing is not in the arena.
inline constexpr uint64_t kNotShared = UINT64_MAX;

// Offsets are in the rank's arena.
struct Answers {
  uint64_t y;
  int64_t y_stride;
  uint64_t routes;
  uint64_t weights;  // FP32; kNotShared means ones
  uint32_t tokens;

  template <class Link>
  [[nodiscard]] TW_FN Rows rows(const Link& link, uint32_t rank) const {
    return {link.direct(rank, y), y_stride};
  }
};

// Routes and weights, from some token on.
struct Choices {
  const TW_GLOBAL Route* routes;
  const TW_GLOBAL float* weights;

  // From the first token, for `answers` that refer to `rank`'s arena.
  template <class Link>
  TW_FN static Choices of(const Link& link, uint32_t rank, const Answers& answers) {
    return {link.template direct<Route>(rank, answers.routes),
            answers.weights == kNotShared ? nullptr
                                          : link.template direct<float>(rank, answers.weights)};
  }

  template <class Core>
  [[nodiscard]] TW_FN Choices of_token(Core& core, uint32_t token, size_t top_k) const {
    Choices result{routes + (token * top_k), nullptr};
    if (weights != nullptr) {
      result.weights = weights + (token * top_k);
      core.invalidate(result.weights, top_k * sizeof(float));  // The routes predate this launch.
    }
    return result;
  }

  template <class Core>
  [[nodiscard]] TW_FN float weight(Core& core, size_t slot) const {
    return weights == nullptr ? 1.0F : core.load(weights + slot);
  }
};

// A rank that gives up returns to its caller, who may change the rows that this core was reading.
// Whether none of `count` ranks, `rank_of(0)` and so on, has.
template <class Core, class Link, class RankOf>
[[nodiscard]] TW_FN bool held_still(Core& core, const Link& link, uint32_t count, RankOf rank_of) {
  // Keeps the loads of rows ahead of the loads below. Pairs with the fence that follows the store
  // to an owner's state: if a row had changed, so had the state.
  core.finish_loads();
  return !any(core, count, [&](auto& lane, uint32_t index) {
    return lane.acquire(link.template direct<uint64_t>(rank_of(index), control::kState)) != 0;
  });
}

}  // namespace tilewire::kernels
