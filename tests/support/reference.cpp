#include "support/reference.hpp"

#include <algorithm>
#include <cmath>

#include "support/floats.hpp"
#include "support/noise.hpp"

namespace tilewire::test {
namespace {

// Keeps the streams of noise that one key gives apart.
enum Stream { kId, kWeight, kInput, kAnswer };

Row ordinary_row(uint64_t seed, const Layer& layer) {
  Row row(layer.hidden);
  for (size_t col = 0; col < row.size(); ++col)
    row[col] = ordinary_bits(noise(seed + col), layer.dtype);
  return row;
}

}  // namespace

tw_ep_options Layer::options() const {
  tw_ep_options options = ep_options(experts, hidden, top_k, dtype);
  options.invariant = invariant ? 1 : 0;
  options.max_tokens = max_tokens;
  options.placement = placement.empty() ? nullptr : placement.data();
  options.wire = wire;
  options.group_scales = group_scales ? 1 : 0;
  options.per_route = per_route ? 1 : 0;
  options.fp8_dispatch = fp8_dispatch ? 1 : 0;
  return options;
}

std::vector<int32_t> Layer::owners(int ranks) const {
  if (!placement.empty()) return placement;
  // Dealing the experts out in turn gives the first ranks one more; sorting makes blocks of them.
  std::vector<int32_t> owners(experts);
  for (int32_t expert = 0; expert < experts; ++expert) owners[expert] = expert % ranks;
  std::ranges::sort(owners);
  return owners;
}

Round::Round(Layer shape, int number, const std::vector<int64_t>& tokens)
    : layer(std::move(shape)), batches(tokens.size()) {
  for (size_t rank = 0; rank < tokens.size(); ++rank) {
    for (int64_t index = 0; index < tokens[rank]; ++index) {
      Token& token = batches[rank].emplace_back(Token{.key = noise(number, rank, index)});
      for (int64_t slot = 0; slot < layer.top_k; ++slot) {
        token.ids.push_back(static_cast<int64_t>(noise(token.key, kId, slot) % layer.experts));
        // From -0.5 to 1.5, with more digits than FP32 has.
        token.weights.push_back(std::ldexp(noise(token.key, kWeight, slot), -63) - 0.5);
      }
    }
  }
}

Round& Round::route(const std::function<int64_t(const Token&, int64_t)>& id) {
  for (std::vector<Token>& batch : batches) {
    for (Token& token : batch) {
      for (int64_t slot = 0; slot < layer.top_k; ++slot) token.ids[slot] = id(token, slot);
    }
  }
  return *this;
}

Row Round::input(const Token& token) const {
  if (!input_bits) return ordinary_row(noise(token.key, kInput), layer);
  Row row(layer.hidden);
  const uint64_t mask = (uint64_t{1} << 8 * tw_dtype_size(layer.dtype)) - 1;
  for (int64_t col = 0; col < layer.hidden; ++col) row[col] = input_bits(token, col) & mask;
  return row;
}

Row Round::answer(const Token& token, int64_t slot) const {
  if (!answer_value) return ordinary_row(noise(token.key, kAnswer, slot), layer);
  Row row(layer.hidden);
  for (int64_t col = 0; col < layer.hidden; ++col) {
    row[col] = encode(answer_value(token, slot, col), layer.dtype);
  }
  return row;
}

Round all_nan(const Layer& layer, int number, int ranks) {
  Round round(layer, number, ranks);
  round.input_bits = [](const Token&, int64_t) { return ~uint64_t{0}; };
  round.answer_value = [](const Token&, int64_t, int64_t) { return NAN; };
  return round;
}

Round oddly_routed(const Layer& layer, int number, int ranks) {
  Round round(layer, number, ranks);
  round.route([](const Token& token, int64_t slot) -> int64_t {
    if (token.key % 8 == 0 || noise(token.key, slot) % 10 < 3) return -1;
    return token.ids[token.key % 8 == 1 ? 0 : slot];
  });
  for (std::vector<Token>& batch : round.batches) {
    for (Token& token : batch) {
      // The weight of an unused slot must not count either.
      if (token.ids[0] < 0) token.weights[0] = NAN;
    }
  }
  return round;
}

std::vector<Route> routes_to(const Round& round, int rank) {
  const auto ranks = static_cast<int>(round.batches.size());
  const std::vector<int32_t> owners = round.layer.owners(ranks);
  std::vector<Route> routes;
  for (int source = 0; source < ranks; ++source) {
    for (int64_t token = 0; token < std::ssize(round.batches[source]); ++token) {
      for (int64_t slot = 0; slot < round.layer.top_k; ++slot) {
        const int64_t expert = round.batches[source][token].ids[slot];
        if (expert < 0 || expert >= round.layer.experts) continue;
        if (owners[expert] == rank) routes.push_back({expert, source, token, slot});
      }
    }
  }
  std::ranges::stable_sort(routes, {}, &Route::expert);
  return routes;
}

Sum weighted_sum(const std::vector<Term>& terms, int64_t col, tw_dtype dtype, int levels) {
  // Only -0 leaves every first addend as it is, but no addends give +0.
  float in_order = terms.empty() ? 0.0F : -0.0F;
  double float64 = in_order;
  double magnitudes = 0;
  for (const Term& term : terms) {
    const double value = decode(term.row[col], dtype);
    in_order = std::fma(static_cast<float>(term.weight), static_cast<float>(value), in_order);
    float64 += term.weight * value;
    magnitudes += std::abs(term.weight * value);
  }
  // Half a step for each level of partial sums, half for the total, and an FP32 step for each
  // addition.
  const auto additions = static_cast<double>(terms.size() + 1);
  const double tolerance =
      epsilon(dtype) / 2 * (levels * magnitudes * (1 + epsilon(dtype)) + std::abs(float64)) +
      additions * (0x1p-23 * magnitudes + tiniest(dtype));
  return {in_order, float64, tolerance};
}

bool same(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

}  // namespace tilewire::test
