// The data of a measured round, the experts that answer it, and the checks of its results.
//
// Every value is a function of (batch, rank, token, column), so a rank knows what its peers sent
// without asking them. An expert flips sign and fraction bits by a pattern of its own: that is
// exact and runs at the speed of memory, and the answers of two experts are unrelated.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "harness/contender.hpp"
#include "harness/floats.hpp"
#include "harness/random.hpp"
#include "harness/routing.hpp"

namespace tilewire::harness {

class Workload {
 public:
  // With `alone`, this rank holds every expert and receives only its own tokens.
  Workload(const Shape& shape, const Routing& routing, uint64_t seed, int rank, int ranks,
           bool alone);

  // Draws the routing of a batch, which the calls below then work on.
  void select(uint64_t batch);

  [[nodiscard]] const Routes& routes() const { return routes_[rank_]; }
  // The rows that this rank must receive, and how many tokens of other ranks they hold.
  [[nodiscard]] size_t rows() const { return rows_; }
  [[nodiscard]] size_t visitors() const { return visitors_; }

  void write_tokens(std::byte* x) const;

  // Throws unless the counts are right. Writes every row of `answers`.
  void run_experts(const Delivery& delivery, std::byte* answers) const;

  // Throws unless the rows are exact, and `out` is within rounding of a float64 reference. Looks at
  // a few columns of every row and token, and at all of one; with `everything`, at all of all.
  void verify(const Delivery& delivery, const std::byte* out, bool everything) const;

 private:
  // A token's row is values ^ flips.
  struct Token {
    const std::byte* values;
    const std::byte* flips;
  };
  struct Columns {
    size_t begin;
    size_t end;
  };

  [[nodiscard]] Token token(int rank, size_t index) const;
  [[nodiscard]] const std::byte* flips(size_t offset) const;
  [[nodiscard]] bool is_local(int64_t expert) const;
  [[nodiscard]] Columns sample(Random& random, bool whole) const;
  void verify_rows(const std::byte* rows, Random& random, bool everything) const;
  void verify_token(size_t index, const std::byte* out, Columns columns) const;

  Shape shape_;
  FloatFormat format_;
  const Routing& routing_;
  uint64_t seed_;
  int rank_;
  int first_source_;
  int end_source_;
  int64_t first_expert_;
  std::vector<std::byte> values_;
  std::vector<std::byte> flips_;

  uint64_t batch_ = 0;
  std::vector<Routes> routes_;   // By rank.
  std::vector<int64_t> counts_;  // By local expert.
  size_t rows_ = 0;
  size_t visitors_ = 0;
};

}  // namespace tilewire::harness
