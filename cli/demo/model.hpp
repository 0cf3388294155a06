// A small mixture-of-experts layer with random weights. It knows nothing of ranks.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace tilewire::cli {

constexpr int kHidden = 512;
constexpr int kExpertWidth = 128;
constexpr int kExperts = 32;
constexpr int kTopK = 4;

template <class Real>
using Vector = std::array<Real, kHidden>;

// Random numbers with mean 0 and the given variance. Equal keys give equal numbers.
std::vector<float> random_values(size_t count, uint64_t key, double variance);

// Softmax over the top-k scores. A bias makes some experts far more popular than others.
class Router {
 public:
  Router();
  void route(const Vector<double>& x, std::span<int32_t> ids, std::span<float> weights) const;

 private:
  std::vector<float> matrix_;
};

// A SwiGLU feed-forward block.
class Expert {
 public:
  explicit Expert(int id);

  template <class Real>
  [[nodiscard]] Vector<Real> operator()(const Vector<Real>& x) const;

 private:
  std::vector<float> gate_;
  std::vector<float> up_;
  std::vector<float> down_;
};

}  // namespace tilewire::cli
