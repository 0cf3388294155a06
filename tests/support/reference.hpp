// What dispatch and combine must give, worked out serially and with none of the library's code.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "support/array.hpp"

namespace tilewire::test {

struct Layer {
  [[nodiscard]] tw_ep_options options() const;
  // The rank of each expert.
  [[nodiscard]] std::vector<int32_t> owners(int ranks) const;

  int64_t experts = 12;
  int64_t hidden = 256;
  int64_t top_k = 2;
  tw_dtype dtype = TW_BFLOAT16;
  bool invariant = false;
  int64_t max_tokens = 0;
  std::vector<int32_t> placement{};
  tw_wire wire = TW_WIRE_NATIVE;
  bool group_scales = false;
  bool per_route = false;
  bool fp8_dispatch = false;
};

struct Token {
  uint64_t key = 0;  // Decides its row and the experts' answers, wherever the token is.
  std::vector<int64_t> ids{};
  std::vector<double> weights{};
};

// One dispatch and its combine, on all ranks.
struct Round {
  // Random routing, with `tokens[rank]` tokens on each rank. All data differs by `number`.
  Round(Layer shape, int number, const std::vector<int64_t>& tokens);
  Round(const Layer& shape, int number, int ranks, int64_t tokens = 32)
      : Round(shape, number, std::vector<int64_t>(ranks, tokens)) {}

  // Sets each id to `id(token, slot)`.
  Round& route(const std::function<int64_t(const Token&, int64_t)>& id);

  [[nodiscard]] Row input(const Token& token) const;
  // Every slot gets an answer of its own, so no mix-up of rows can go unnoticed.
  [[nodiscard]] Row answer(const Token& token, int64_t slot) const;

  Layer layer;
  std::vector<std::vector<Token>> batches;
  // If set, these take the place of ordinary numbers.
  std::function<uint64_t(const Token&, int64_t col)> input_bits;
  std::function<double(const Token&, int64_t slot, int64_t col)> answer_value;
};

// Leaves NaN wherever the library has put a row.
Round all_nan(const Layer& layer, int number, int ranks);
// With unused slots, tokens that have only those, and repeated ids.
Round oddly_routed(const Layer& layer, int number, int ranks);

struct Route {
  int64_t expert;
  int source;
  int64_t token;
  int64_t slot;
};

// What `rank` must receive, in order.
std::vector<Route> routes_to(const Round& round, int rank);

struct Term {
  double weight;
  Row row;
};

// One element of a weighted sum.
struct Sum {
  float float32;  // In order, by fused multiply-add.
  double float64;
  // How far from `float64` it may be if partial sums are rounded to the row type on the way.
  double tolerance;
};

// A term is in `levels` partial sums at most: its rank's, and its host's.
Sum weighted_sum(const std::vector<Term>& terms, int64_t col, tw_dtype dtype, int levels = 1);

// Equal in value and sign, or both NaN.
bool same(double a, double b);

}  // namespace tilewire::test
