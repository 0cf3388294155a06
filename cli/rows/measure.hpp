// The speed and the error of each packed format, through the C interface.
#pragma once

#include <tilewire.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace tilewire::cli {

struct PackedFormat {
  const char* name;
  tw_dtype type;
  bool float8;
  bool groups;
};

inline constexpr std::array<PackedFormat, 4> kPackedFormats = {{
    {"int8 row", TW_INT8_ROW, false, false},
    {"fp8 row", TW_FP8_ROW, true, false},
    {"int8 groups", TW_INT8_GROUPS, false, true},
    {"fp8 groups", TW_FP8_GROUPS, true, true},
}};

// The terms of a sum, as in a combine.
inline constexpr size_t kSummedRows = 6;

struct RowShape {
  size_t hidden;
  tw_dtype dtype;
};

struct RowRates {
  const char* format;
  size_t rows;
  double memcpy_gb_s;
  // As shares of that, counting each row at its native size:
  double quantize;
  double sum;         // of kSummedRows packed rows into a native one
  double dequantize;  // a sum of one
};

struct RowErrors {
  const char* format;
  size_t bytes;
  // The error's root mean square, as a share of the data's:
  double gaussian;
  double outliers;
  double of_bound;  // the worst element's error, as a share of its bound
};

// Both throw if a result is wrong. `rows` is a multiple of kSummedRows.
std::vector<RowRates> measure_rates(RowShape shape, size_t rows, int64_t turns);
std::vector<RowErrors> measure_errors(RowShape shape);

}  // namespace tilewire::cli
