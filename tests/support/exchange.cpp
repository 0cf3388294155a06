#include "support/exchange.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <stdexcept>

#include "support/floats.hpp"

namespace tilewire::test {
namespace {

template <class... Values>
void require(bool holds, fmt::format_string<const Values&...> complaint, const Values&... values) {
  if (!holds) throw std::runtime_error(fmt::format(complaint, values...));
}

template <class Value>
Row encode_row(const std::vector<Value>& values, tw_dtype dtype) {
  Row row(values.size());
  std::ranges::transform(values, row.begin(),
                         [=](Value value) { return encode(static_cast<double>(value), dtype); });
  return row;
}

bool is_near(double value, const Sum& sum, tw_dtype dtype) {
  // No tolerance applies to infinity and NaN.
  if (!std::isfinite(round_to(dtype, sum.float64)))
    return same(value, round_to(dtype, sum.float64));
  return std::abs(value - sum.float64) <= sum.tolerance;
}

}  // namespace

Style path(int turn) {
  if (turn % kPaths == 0) return {.places = {Place::kShared}};
  if (turn % kPaths == 1) return {.places = {Place::kPrivate}};
  if (turn % kPaths == 2) return {.places = {Place::kOverRows}};
  return {.places = {Place::kPrivate, Place::kShared, Place::kOverRows}};
}

Exchange::Exchange(const Comm& comm, const ExpertParallel& ep, Round round, Style style)
    : comm_(comm),
      ep_(ep),
      rank_(comm.rank()),
      levels_(comm.info().hosts > 1 ? 2 : 1),
      round_(std::move(round)),
      style_(std::move(style)),
      routes_(routes_to(round_, rank_)) {
  const Layer& layer = round_.layer;
  const int64_t tokens = std::ssize(batch());
  x = Array(layer.dtype, tokens, layer.hidden, style_.layout);
  ids = Array(style_.id_type, tokens, layer.top_k, style_.layout);
  weights = Array(style_.weight_type, tokens, layer.top_k, style_.layout);
  out = Array(layer.dtype, tokens, layer.hidden, style_.layout);
  for (int64_t t = 0; t < tokens; ++t) {
    store_row(x.matrix(), t, round_.input(batch()[t]));
    store_row(ids.matrix(), t, encode_row(batch()[t].ids, style_.id_type));
    store_row(weights.matrix(), t, encode_row(batch()[t].weights, style_.weight_type));
  }
}

Exchange& Exchange::dispatch() {
  call_dispatch();
  // The inputs are the caller's again.
  scribble(x.matrix());
  scribble(ids.matrix());
  if (style_.weights == Weights::kAtDispatch) scribble(weights.matrix());
  check_rows();
  answer();
  return *this;
}

std::vector<Row> Exchange::combine() {
  call_combine();
  scribble(y);  // A peer that still read it would now get NaN.
  check_sums();
  std::vector<Row> sums(batch().size());
  for (int64_t t = 0; t < std::ssize(sums); ++t) sums[t] = load_row(out.matrix(), t);
  return sums;
}

void Exchange::call_dispatch() {
  std::optional<tw_matrix> given;
  Array not_numbers;
  if (style_.weights == Weights::kAtDispatch) given = weights.matrix();
  if (style_.weights == Weights::kTwice) {
    not_numbers = Array(style_.weight_type, std::ssize(batch()), round_.layer.top_k);
    given = not_numbers.matrix();
  }
  dispatched = ep_.dispatch(x.matrix(), ids.matrix(), given);
}

void Exchange::check_rows(const tw_matrix& rows, const int64_t* counts) const {
  const Layer& layer = round_.layer;
  const tw_matrix shape = tw_matrix_of(nullptr, layer.dtype, row_count(), layer.hidden);
  require(rows.rows == shape.rows && rows.cols == shape.cols && rows.dtype == shape.dtype,
          "dispatch gave [{}, {}] of {}, not [{}, {}] of {}", rows.rows, rows.cols,
          tw_dtype_name(rows.dtype), shape.rows, shape.cols, tw_dtype_name(shape.dtype));
  require(rows.row_stride == shape.row_stride && rows.col_stride == shape.col_stride,
          "the dispatched rows are not contiguous");

  const std::vector<int32_t> owners = layer.owners(static_cast<int>(round_.batches.size()));
  std::vector<int32_t> local;
  for (int32_t expert = 0; expert < layer.experts; ++expert) {
    if (owners[expert] == rank_) local.push_back(expert);
  }
  require(ep_.local_experts() == local, "the local experts are wrong");
  for (size_t index = 0; index < local.size(); ++index) {
    const int64_t count =
        std::ssize(std::ranges::equal_range(routes_, local[index], {}, &Route::expert));
    require(counts[index] == count, "expert {} has a count of {}, not {}", local[index],
            counts[index], count);
  }

  for (int64_t row = 0; row < rows.rows; ++row) {
    const Route& route = routes_[row];
    require(load_row(rows, row) == round_.input(round_.batches[route.source][route.token]),
            "row {} is not token {} of rank {}, for expert {}", row, route.token, route.source,
            route.expert);
  }
}

void Exchange::answer() {
  y = dispatched.rows;
  if (place(rank_) != Place::kOverRows) {
    answers_ = Array(round_.layer.dtype, y.rows, y.cols, style_.layout,
                     place(rank_) == Place::kShared ? &comm_ : nullptr);
    y = answers_.matrix();
  }
  write_answers(y);
}

void Exchange::write_answers(const tw_matrix& answers) const {
  for (int64_t row = 0; row < row_count(); ++row) {
    const Route& route = routes_[row];
    store_row(answers, row, round_.answer(round_.batches[route.source][route.token], route.slot));
  }
}

void Exchange::call_combine() const {
  const bool given = style_.weights == Weights::kAtCombine || style_.weights == Weights::kTwice;
  ep_.combine(y, dispatched, out.matrix(), given ? std::optional(weights.matrix()) : std::nullopt);
}

double Exchange::weight(const Token& token, int64_t slot) const {
  if (style_.weights == Weights::kNowhere) return 1;
  return round_to(TW_FLOAT32, round_to(style_.weight_type, token.weights[slot]));
}

void Exchange::check_sums() const {
  const Layer& layer = round_.layer;
  const std::vector<int32_t> owners = layer.owners(static_cast<int>(round_.batches.size()));
  for (int64_t t = 0; t < std::ssize(batch()); ++t) {
    const Token& token = batch()[t];
    std::vector<Term> terms;
    bool exact = true;
    for (int64_t slot = 0; slot < layer.top_k; ++slot) {
      if (token.ids[slot] < 0) continue;
      terms.push_back({weight(token, slot), round_.answer(token, slot)});
      const int owner = owners[token.ids[slot]];
      if (!layer.invariant && owner != rank_ && (levels_ == 2 || place(owner) == Place::kPrivate))
        exact = false;
    }
    const Row got = load_row(out.matrix(), t);
    for (int64_t col = 0; col < layer.hidden; ++col) {
      const double value = decode(got[col], layer.dtype);
      const Sum sum = weighted_sum(terms, col, layer.dtype, levels_);
      const double rounded = round_to(layer.dtype, sum.float32);
      require(!exact || same(value, rounded), "token {}, column {} is {}, not exactly {}", t, col,
              value, rounded);
      require(is_near(value, sum, layer.dtype), "token {}, column {} is {}, not within {} of {}", t,
              col, value, sum.tolerance, sum.float64);
    }
  }
  require(out.guards_intact(), "combine wrote outside `out`");
}

std::vector<Row> expect_correct(const Comm& comm, const ExpertParallel& ep, const Round& round,
                                const Style& style) {
  return Exchange(comm, ep, round, style).dispatch().combine();
}

std::vector<Row> expect_correct(const Comm& comm, const Round& round, const Style& style) {
  return expect_correct(comm, ExpertParallel(comm, round.layer.options()), round, style);
}

void expect_correct_on_all_paths(const Comm& comm, const Round& round) {
  const ExpertParallel ep(comm, round.layer.options());
  for (int turn = 0; turn < kPaths; ++turn) expect_correct(comm, ep, round, path(turn));
}

void expect_usable(const Comm& comm, int number) {
  expect_correct(comm, Round({}, number, comm.size(), 8), path(number));
}

}  // namespace tilewire::test
