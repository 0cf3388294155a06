#include "harness/workload.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "harness/failure.hpp"

namespace tilewire::harness {
namespace {

// A token picks two offsets below this, which gives millions of rows from tables that take little
// of the cache.
constexpr size_t kOffsets = 2048;
constexpr size_t kSampledColumns = 4;
constexpr double kLargestMagnitude = 2;

void write_xor(std::byte* __restrict target, const std::byte* a, const std::byte* b, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i) target[i] = a[i] ^ b[i];
}

}  // namespace

Workload::Workload(const Shape& shape, const Routing& routing, uint64_t seed, int rank, int ranks,
                   bool alone)
    : shape_(shape),
      format_(shape.dtype),
      routing_(routing),
      seed_(seed),
      rank_(rank),
      first_source_(alone ? rank : 0),
      end_source_(alone ? rank + 1 : ranks),
      first_expert_(alone ? 0 : shape.first_expert(rank, ranks)),
      values_((shape.hidden + kOffsets) * format_.bytes()),
      flips_(values_.size() + (shape.num_experts * format_.bytes())),
      routes_(ranks),
      counts_(alone ? shape.num_experts : shape.first_expert(rank + 1, ranks) - first_expert_) {
  Random random{seed};
  const auto sign_and_fraction = [&] {
    return static_cast<uint32_t>(random.below(uint64_t{1} << 32)) &
           (format_.sign_bit() | format_.fraction_mask());
  };
  // Magnitudes from 1/8 to 2, whatever is flipped.
  for (size_t i = 0; i < values_.size() / format_.bytes(); ++i) {
    const uint32_t power = format_.power_of_two(-static_cast<int>(random.below(4)));
    format_.store(values_.data(), i, power | sign_and_fraction());
  }
  for (size_t i = 0; i < flips_.size() / format_.bytes(); ++i) {
    format_.store(flips_.data(), i, sign_and_fraction());
  }
}

void Workload::select(uint64_t batch) {
  batch_ = batch;
  std::ranges::fill(counts_, 0);
  rows_ = visitors_ = 0;
  for (int source = first_source_; source < end_source_; ++source) {
    Routes& routes = routes_[source];
    routing_.fill({.seed = seed_,
                   .batch = batch,
                   .rank = static_cast<uint64_t>(source),
                   .ranks = routes_.size(),
                   .tokens = static_cast<uint64_t>(shape_.tokens)},
                  routes);
    for (size_t start = 0; start < shape_.slots(); start += shape_.top_k) {
      const size_t rows_before = rows_;
      for (const int32_t expert : std::span(routes.ids).subspan(start, shape_.top_k)) {
        if (!is_local(expert)) continue;
        ++counts_[expert - first_expert_];
        ++rows_;
      }
      if (source != rank_ && rows_ != rows_before) ++visitors_;
    }
  }
}

void Workload::write_tokens(std::byte* x) const {
  const size_t row_bytes = shape_.row_bytes();
  for (int64_t index = 0; index < shape_.tokens; ++index) {
    const Token row = token(rank_, index);
    write_xor(x + (index * row_bytes), row.values, row.flips, row_bytes);
  }
}

void Workload::run_experts(const Delivery& delivery, std::byte* answers) const {
  const size_t row_bytes = shape_.row_bytes();
  size_t offset = 0;
  for (int64_t local = 0; local < std::ssize(counts_); ++local) {
    const int64_t expert = first_expert_ + local;
    if (delivery.counts[local] != counts_[local]) {
      fail("expert {} got {} rows, but should get {}", expert, delivery.counts[local],
           counts_[local]);
    }
    for (int64_t row = 0; row < counts_[local]; ++row, offset += row_bytes) {
      write_xor(answers + offset, delivery.rows + offset, flips(kOffsets + expert), row_bytes);
    }
  }
}

void Workload::verify(const Delivery& delivery, const std::byte* out, bool everything) const {
  Random random{batch_};
  verify_rows(delivery.rows, random, everything);
  const size_t whole = random.below(shape_.tokens);
  for (size_t index = 0; index < static_cast<size_t>(shape_.tokens); ++index) {
    verify_token(index, out + (index * shape_.row_bytes()),
                 sample(random, everything || index == whole));
  }
}

Workload::Token Workload::token(int rank, size_t index) const {
  Random random{batch_, static_cast<uint64_t>(rank), index};
  return {&values_[random.below(kOffsets) * format_.bytes()], flips(random.below(kOffsets))};
}

const std::byte* Workload::flips(size_t offset) const { return &flips_[offset * format_.bytes()]; }

bool Workload::is_local(int64_t expert) const {
  return expert >= first_expert_ && expert < first_expert_ + std::ssize(counts_);
}

Workload::Columns Workload::sample(Random& random, bool whole) const {
  const size_t hidden = shape_.hidden;
  if (whole || hidden <= kSampledColumns) return {0, hidden};
  const size_t begin = random.below(hidden - kSampledColumns + 1);
  return {begin, begin + kSampledColumns};
}

void Workload::verify_rows(const std::byte* rows, Random& random, bool everything) const {
  std::vector<size_t> next_row(counts_.size());
  std::exclusive_scan(counts_.begin(), counts_.end(), next_row.begin(), int64_t{0});
  const size_t whole = random.below(rows_ + 1);
  for (int source = first_source_; source < end_source_; ++source) {
    for (size_t slot = 0; slot < shape_.slots(); ++slot) {
      const int32_t expert = routes_[source].ids[slot];
      if (!is_local(expert)) continue;
      const size_t row = next_row[expert - first_expert_]++;
      const std::byte* got = rows + (row * shape_.row_bytes());
      const Token sent = token(source, slot / shape_.top_k);
      const auto [begin, end] = sample(random, everything || row == whole);
      for (size_t i = begin; i < end; ++i) {
        if (format_.load(got, i) != (format_.load(sent.values, i) ^ format_.load(sent.flips, i))) {
          fail("dispatched row {} should be token {} of rank {}, but differs in column {}", row,
               slot / shape_.top_k, source, i);
        }
      }
    }
  }
}

void Workload::verify_token(size_t index, const std::byte* out, Columns columns) const {
  const Token sent = token(rank_, index);
  const auto ids = std::span(routes().ids).subspan(index * shape_.top_k, shape_.top_k);
  const auto weights = std::span(routes().weights).subspan(index * shape_.top_k, shape_.top_k);
  // A term passes at most `steps` FP32 additions, and two roundings to the type: of its rank's
  // partial sum, and of the result. Between hosts, its host's sum is a third.
  const auto steps = static_cast<double>(ids.size() + routes_.size());
  // A quantised row or sum adds the error of its format, which for INT8 goes by its largest
  // element.
  const double relative = ((shape_.hosts > 1 ? 3.01 : 2.01) * format_.roundoff()) +
                          (steps * 0x1p-24) + (shape_.wire.format == TW_WIRE_FP8 ? 0x1.04p-4 : 0);
  const double per_weight =
      kLargestMagnitude * std::array{0.0, 0.6 / 127, 0x1p-10 / 448}[shape_.wire.format];
  const double absolute = steps * format_.least_subnormal();
  for (size_t i = columns.begin; i < columns.end; ++i) {
    const uint32_t bits = format_.load(sent.values, i) ^ format_.load(sent.flips, i);
    double expected = 0;
    double tolerance = absolute;
    for (size_t k = 0; k < ids.size(); ++k) {
      if (ids[k] < 0) continue;
      const uint32_t answer = bits ^ format_.load(flips(kOffsets + ids[k]), i);
      const double term = weights[k] * format_.decode(answer);
      expected += term;
      tolerance += (relative * std::abs(term)) + (per_weight * std::abs(weights[k]));
    }
    const double got = format_.decode(format_.load(out, i));
    if (std::isnan(got) || std::abs(got - expected) > tolerance) {
      fail("combined token {}, column {} is {}, but should be {}", index, i, got, expected);
    }
  }
}

}  // namespace tilewire::harness
