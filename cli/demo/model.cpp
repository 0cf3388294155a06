#include "demo/model.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness/random.hpp"

namespace tilewire::cli {
namespace {

constexpr uint64_t kRouterKey = 1 << 20;
constexpr uint64_t kFirstExpertKey = kRouterKey + 1;
constexpr size_t kExpertWeights = size_t{kHidden} * kExpertWidth;

// x [In] times matrix [In, Out].
template <size_t Out, class Real, size_t In>
std::array<Real, Out> multiply(const std::array<Real, In>& x, const std::vector<float>& matrix) {
  std::array<Real, Out> y{};
  for (size_t i = 0; i < In; ++i) {
    for (size_t j = 0; j < Out; ++j) y[j] += x[i] * matrix[(i * Out) + j];
  }
  return y;
}

}  // namespace

std::vector<float> random_values(size_t count, uint64_t key, double variance) {
  harness::Random random{key};
  const auto width = static_cast<float>(std::sqrt(12 * variance));
  std::vector<float> values(count);
  for (float& value : values) value = (random.unit() - 0.5F) * width;
  return values;
}

Router::Router() : matrix_(random_values(size_t{kHidden} * kExperts, kRouterKey, 1.0 / kHidden)) {}

void Router::route(const Vector<double>& x, std::span<int32_t> ids,
                   std::span<float> weights) const {
  auto scores = multiply<kExperts>(x, matrix_);
  for (int expert = 0; expert < kExperts; ++expert) scores[expert] -= 0.5 * std::log(1 + expert);
  std::array<int32_t, kExperts> experts{};
  std::iota(experts.begin(), experts.end(), 0);
  const auto score = [&](int32_t expert) { return scores[expert]; };
  std::ranges::partial_sort_copy(experts, ids, std::greater{}, score, score);
  double sum = 0;
  for (const int32_t id : ids) sum += std::exp(scores[id]);
  std::ranges::transform(ids, weights.begin(), [&](int32_t id) {
    return static_cast<float>(std::exp(scores[id]) / sum);
  });
}

Expert::Expert(int id)
    : gate_(random_values(kExpertWeights, kFirstExpertKey + (3 * id), 1.0 / kHidden)),
      up_(random_values(kExpertWeights, kFirstExpertKey + (3 * id) + 1, 1.0 / kHidden)),
      down_(random_values(kExpertWeights, kFirstExpertKey + (3 * id) + 2, 1.0 / kExpertWidth)) {}

template <class Real>
Vector<Real> Expert::operator()(const Vector<Real>& x) const {
  const auto gate = multiply<kExpertWidth>(x, gate_);
  auto inner = multiply<kExpertWidth>(x, up_);
  for (size_t i = 0; i < inner.size(); ++i) inner[i] *= gate[i] / (1 + std::exp(-gate[i]));
  return multiply<kHidden>(inner, down_);
}

template Vector<float> Expert::operator()(const Vector<float>&) const;
template Vector<double> Expert::operator()(const Vector<double>&) const;

}  // namespace tilewire::cli
