// Where a workload's expert ids and weights come from.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace tilewire::harness {

constexpr int64_t kMaxExperts = 1 << 20;  // The library's limit.
constexpr int64_t kMaxTopK = 256;         // Drawing a token's experts takes top_k^2 steps.

// One rank's batch, [tokens, top_k].
struct Routes {
  std::vector<int32_t> ids;
  std::vector<float> weights;
};

// Names one rank's batch. Equal draws give equal routes, on any rank.
struct Draw {
  uint64_t seed = 0;
  uint64_t batch = 0;
  uint64_t rank = 0;
  uint64_t ranks = 1;
  uint64_t tokens = 0;
};

// Where there are several layers, the ranks of a batch share one, and batches take them in turn.
class Routing {
 public:
  Routing(int64_t num_experts, int64_t top_k) : num_experts_(num_experts), top_k_(top_k) {}
  Routing(const Routing&) = delete;
  Routing& operator=(const Routing&) = delete;
  virtual ~Routing() = default;

  [[nodiscard]] int64_t num_experts() const { return num_experts_; }
  [[nodiscard]] int64_t top_k() const { return top_k_; }

  void fill(const Draw& draw, Routes& routes) const {
    routes.ids.resize(draw.tokens * top_k_);
    routes.weights.resize(routes.ids.size());
    write(draw, routes);
  }

 private:
  virtual void write(const Draw& draw, Routes& routes) const = 0;

  int64_t num_experts_;
  int64_t top_k_;
};

// Each token draws `top_k` distinct experts in proportion to their popularity[layer][expert], and
// random weights that sum to 1. Every layer needs at least `top_k` positive entries.
std::unique_ptr<Routing> popular_routing(std::span<const std::vector<double>> popularity,
                                         int64_t top_k);

std::unique_ptr<Routing> uniform_routing(int64_t num_experts, int64_t top_k);

// Replays each layer's tokens in order, from token `seed`, and starts over at the end.
std::unique_ptr<Routing> recorded_routing(std::vector<Routes> layers, int64_t num_experts,
                                          int64_t top_k);

}  // namespace tilewire::harness
