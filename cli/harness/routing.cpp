#include "harness/routing.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "harness/failure.hpp"
#include "harness/random.hpp"

namespace tilewire::harness {
namespace {

class PopularRouting final : public Routing {
 public:
  PopularRouting(std::span<const std::vector<double>> popularity, int64_t top_k)
      : Routing(std::ssize(popularity.front()), top_k) {
    for (const auto& layer : popularity) {
      // Whole tickets make it exact to take a chosen expert out of the draw.
      const double most = std::ranges::max(layer);
      auto& first = first_ticket_.emplace_back(1, 0);
      for (const double share : layer) {
        const auto tickets = static_cast<uint64_t>(std::ceil(share / most * 0x1p32));
        first.push_back(first.back() + std::max<uint64_t>(tickets, share > 0 ? 1 : 0));
      }
    }
  }

 private:
  void write(const Draw& draw, Routes& routes) const override {
    const auto& first = first_ticket_[draw.batch % first_ticket_.size()];
    const auto tickets = [&](int32_t expert) { return first[expert + 1] - first[expert]; };
    Random random{draw.seed, draw.batch, draw.rank};
    std::vector<int32_t> chosen;  // Ascending.
    for (size_t start = 0; start < routes.ids.size(); start += top_k()) {
      chosen.clear();
      uint64_t left = first.back();
      for (int32_t& id : std::span(routes.ids).subspan(start, top_k())) {
        uint64_t ticket = random.below(left);
        auto next = chosen.begin();
        for (; next != chosen.end() && first[*next] <= ticket; ++next) ticket += tickets(*next);
        id = static_cast<int32_t>(std::ranges::upper_bound(first, ticket) - first.begin() - 1);
        chosen.insert(next, id);
        left -= tickets(id);
      }
      const auto weights = std::span(routes.weights).subspan(start, top_k());
      float sum = 0;
      for (float& weight : weights) {
        weight = random.unit();
        sum += weight;
      }
      for (float& weight : weights) weight /= sum;
    }
  }

  std::vector<std::vector<uint64_t>> first_ticket_;  // [layer][expert], and then the total.
};

class RecordedRouting final : public Routing {
 public:
  RecordedRouting(std::vector<Routes> layers, int64_t num_experts, int64_t top_k)
      : Routing(num_experts, top_k), layers_(std::move(layers)) {}

 private:
  void write(const Draw& draw, Routes& routes) const override {
    const Routes& layer = layers_[draw.batch % layers_.size()];
    const uint64_t recorded = layer.ids.size() / top_k();
    const uint64_t earlier_draws = (draw.batch / layers_.size() * draw.ranks) + draw.rank;
    const uint64_t first = (draw.seed % recorded) + (earlier_draws * draw.tokens);
    for (uint64_t token = 0; token < draw.tokens; ++token) {
      const uint64_t from = (first + token) % recorded * top_k();
      std::copy_n(&layer.ids[from], top_k(), &routes.ids[token * top_k()]);
      std::copy_n(&layer.weights[from], top_k(), &routes.weights[token * top_k()]);
    }
  }

  std::vector<Routes> layers_;
};

}  // namespace

std::unique_ptr<Routing> popular_routing(std::span<const std::vector<double>> popularity,
                                         int64_t top_k) {
  return std::make_unique<PopularRouting>(popularity, top_k);
}

std::unique_ptr<Routing> uniform_routing(int64_t num_experts, int64_t top_k) {
  if (top_k > num_experts) {
    fail("--top-k {} needs as many distinct experts, but --experts is {}", top_k, num_experts);
  }
  const std::vector<double> equal(num_experts, 1.0);
  return popular_routing({&equal, 1}, top_k);
}

std::unique_ptr<Routing> recorded_routing(std::vector<Routes> layers, int64_t num_experts,
                                          int64_t top_k) {
  return std::make_unique<RecordedRouting>(std::move(layers), num_experts, top_k);
}

}  // namespace tilewire::harness
