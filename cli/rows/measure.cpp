#include "rows/measure.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <random>
#include <ranges>

#include "harness/failure.hpp"
#include "harness/floats.hpp"
#include "harness/pages.hpp"
#include "harness/percentile.hpp"

namespace tilewire::cli {
namespace {

// Longer batches repeat these, so that the first are checked by value and the rest by their bytes.
constexpr size_t kDistinctRows = 4 * kSummedRows;
// A timing takes as many passes as cover this.
constexpr size_t kTimedBytes = size_t{8} << 20;

constexpr size_t kOutlierSpacing = 1000;
constexpr float kOutlierGain = 100;

class Rows {
 public:
  Rows(size_t count, size_t bytes) : bytes_(bytes), pages_(count * bytes) {}

  [[nodiscard]] std::byte* operator[](size_t row) const { return pages_.data() + (row * bytes_); }
  [[nodiscard]] size_t bytes() const { return bytes_; }

  void expect_repeats(size_t count, size_t period, const char* name) const {
    if (count > period &&
        std::memcmp((*this)[0], (*this)[period], (count - period) * bytes_) != 0) {
      harness::fail("{}: equal rows gave different results", name);
    }
  }

 private:
  size_t bytes_;
  harness::Pages pages_;
};

Rows native_rows(RowShape shape, size_t count) {
  return {count, shape.hidden * tw_dtype_size(shape.dtype)};
}

size_t packed_size(const PackedFormat& format, RowShape shape) {
  return tw_rows_quantize(nullptr, format.type, nullptr, shape.dtype, shape.hidden);
}

Rows draw_rows(RowShape shape, size_t count, bool outliers) {
  Rows rows = native_rows(shape, count);
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): runs repeat
  std::normal_distribution<float> gaussian;
  std::vector<float> floats(shape.hidden);
  for (size_t row = 0; row < count; ++row) {
    if (row >= kDistinctRows) {
      std::memcpy(rows[row], rows[row - kDistinctRows], rows.bytes());
      continue;
    }
    for (float& value : floats) {
      value = gaussian(random) * (outliers && random() % kOutlierSpacing == 0 ? kOutlierGain : 1);
    }
    const tw_term term{floats.data(), 1, TW_FLOAT32};
    tw_rows_sum(rows[row], shape.dtype, &term, 1, shape.hidden, 0, nullptr, 0);
  }
  return rows;
}

// An element of a packed row, read by the documented layout and without the library.
struct Unpacked {
  Unpacked(const PackedFormat& format, RowShape shape, const std::byte* row, size_t index) {
    const size_t padded = (shape.hidden + 31) / 32 * 32;
    std::memcpy(&scale, row + (format.groups ? padded + (index / 128 * sizeof scale) : 0),
                sizeof scale);
    const auto bits = static_cast<int>(row[(format.groups ? 0 : 32) + index]);
    const int exponent = (bits >> 3) & 15;
    const double size =
        std::ldexp((bits & 7) + (exponent == 0 ? 0 : 8), std::max(exponent, 1) - 10);
    const double float8 = bits < 128 ? size : -size;
    value = scale * (format.float8 ? float8 : static_cast<int8_t>(bits));
  }

  float scale = 0;
  double value = 0;
};

struct Errors {
  double relative;
  double of_bound;
};

Errors check_packed(const PackedFormat& format, RowShape shape, const Rows& packed,
                    const Rows& source, size_t count) {
  const harness::FloatFormat floats(shape.dtype);
  const double steps = format.type == TW_INT8_ROW && shape.dtype == TW_FLOAT16 ? 0.6 : 0.5001;
  double noise = 0;
  double signal = 0;
  double worst = 0;
  for (size_t row = 0; row < std::min(count, kDistinctRows); ++row) {
    for (size_t i = 0; i < shape.hidden; ++i) {
      const double exact = floats.decode(floats.load(source[row], i));
      const Unpacked got(format, shape, packed[row], i);
      const double error = std::abs(got.value - exact);
      const double bound =
          format.float8 ? std::max(std::abs(exact) / 16, got.scale / 1000.0) : steps * got.scale;
      if (std::isnan(error) || error > bound) {
        harness::fail("{}: element {} of row {} is {}, but became {}", format.name, i, row, exact,
                      got.value);
      }
      noise += error * error;
      signal += exact * exact;
      worst = std::max(worst, error / bound);
    }
  }
  packed.expect_repeats(count, kDistinctRows, format.name);
  return {std::sqrt(noise / signal), worst};
}

constexpr float weight_of(size_t term) { return 1.0F / static_cast<float>(term + 3); }

void check_sums(const PackedFormat& format, RowShape shape, const Rows& sums, const Rows& packed,
                size_t count, size_t terms) {
  const harness::FloatFormat floats(shape.dtype);
  for (size_t row = 0; row < std::min(count, kDistinctRows) / terms; ++row) {
    for (size_t i = 0; i < shape.hidden; ++i) {
      double exact = 0;
      double size = 0;
      for (size_t k = 0; k < terms; ++k) {
        const double part =
            weight_of(k) * Unpacked(format, shape, packed[(row * terms) + k], i).value;
        exact += part;
        size += std::abs(part);
      }
      const double got = floats.decode(floats.load(sums[row], i));
      const double bound = (size * (floats.roundoff() + 0x1p-20)) + floats.least_subnormal();
      if (std::isnan(got) || std::abs(got - exact) > bound) {
        harness::fail("{}: element {} of sum {} is {}, not {}", format.name, i, row, got, exact);
      }
    }
  }
  sums.expect_repeats(count / terms, kDistinctRows / terms, format.name);
}

void quantize_all(const PackedFormat& format, RowShape shape, const Rows& packed,
                  const Rows& source, size_t count) {
  for (size_t row = 0; row < count; ++row) {
    tw_rows_quantize(packed[row], format.type, source[row], shape.dtype, shape.hidden);
  }
}

void sum_all(const PackedFormat& format, RowShape shape, const Rows& sums, const Rows& packed,
             size_t count, size_t terms) {
  const size_t batch_bytes = (count * packed.bytes()) + (count / terms * sums.bytes());
  std::array<tw_term, kSummedRows> list{};
  for (size_t row = 0; row < count / terms; ++row) {
    for (size_t k = 0; k < terms; ++k) {
      list.at(k) = {packed[(row * terms) + k], weight_of(k), format.type};
    }
    tw_rows_sum(sums[row], shape.dtype, list.data(), terms, shape.hidden, batch_bytes, nullptr, 0);
  }
  tw_rows_drain();
}

// Of one pass, which finds the caches as it leaves them itself.
template <class Pass>
double seconds(size_t bytes, Pass pass) {
  const size_t passes = std::max<size_t>(1, kTimedBytes / bytes);
  pass();
  const auto start = std::chrono::steady_clock::now();
  for (size_t i = 0; i < passes; ++i) pass();
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  return time.count() / static_cast<double>(passes);
}

// One format's timings.
class Trial {
 public:
  Trial(const PackedFormat& format, RowShape shape, size_t rows)
      : format_(format), shape_(shape), rows_(rows), packed_(rows, packed_size(format, shape)) {}

  void take_turn(const Rows& source, const Rows& target, bool checks) {
    const size_t bytes = rows_ * source.bytes();
    const double copy = seconds(bytes, [&] {
      for (size_t row = 0; row < rows_; ++row)
        std::memcpy(target[row], source[row], source.bytes());
    });
    gb_s_.push_back(static_cast<double>(bytes) / copy / 1e9);
    quantize_.push_back(
        copy / seconds(bytes, [&] { quantize_all(format_, shape_, packed_, source, rows_); }));
    if (checks) check_packed(format_, shape_, packed_, source, rows_);
    for (const size_t terms : {kSummedRows, size_t{1}}) {
      const double time =
          seconds(bytes, [&] { sum_all(format_, shape_, target, packed_, rows_, terms); });
      (terms == 1 ? dequantize_ : sum_).push_back(copy / time);
      if (checks) check_sums(format_, shape_, target, packed_, rows_, terms);
    }
  }

  [[nodiscard]] RowRates rates() const {
    const auto median = [](const auto& values) { return harness::percentile(values, 50); };
    return {format_.name,      rows_,        median(gb_s_),
            median(quantize_), median(sum_), median(dequantize_)};
  }

 private:
  PackedFormat format_;
  RowShape shape_;
  size_t rows_;
  Rows packed_;
  std::vector<double> gb_s_;
  std::vector<double> quantize_;
  std::vector<double> sum_;
  std::vector<double> dequantize_;
};

}  // namespace

std::vector<RowRates> measure_rates(RowShape shape, size_t rows, int64_t turns) {
  const Rows source = draw_rows(shape, rows, false);
  const Rows target = native_rows(shape, rows);
  std::vector<Trial> trials;
  trials.reserve(kPackedFormats.size());
  for (const PackedFormat& format : kPackedFormats) trials.emplace_back(format, shape, rows);
  // The formats alternate, because memcpy's rate drifts.
  for (int64_t turn = 0; turn < turns; ++turn) {
    for (Trial& trial : trials) trial.take_turn(source, target, turn == turns - 1);
  }
  return trials | std::views::transform(&Trial::rates) | std::ranges::to<std::vector>();
}

std::vector<RowErrors> measure_errors(RowShape shape) {
  const Rows gaussian = draw_rows(shape, kDistinctRows, false);
  const Rows outliers = draw_rows(shape, kDistinctRows, true);
  std::vector<RowErrors> errors;
  for (const PackedFormat& format : kPackedFormats) {
    const Rows packed(kDistinctRows, packed_size(format, shape));
    const auto errors_on = [&](const Rows& source) {
      quantize_all(format, shape, packed, source, kDistinctRows);
      return check_packed(format, shape, packed, source, kDistinctRows);
    };
    const Errors plain = errors_on(gaussian);
    const Errors spiky = errors_on(outliers);
    errors.push_back({format.name, packed.bytes(), plain.relative, spiky.relative,
                      std::max(plain.of_bound, spiky.of_bound)});
  }
  return errors;
}

}  // namespace tilewire::cli
