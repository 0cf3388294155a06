// Matrices in each layout that the interface accepts, with guard bytes round their elements.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "tilewire.hpp"

namespace tilewire::test {

enum class Layout {
  kContiguous,
  kPaddedRows,
  kEveryOtherColumn,
  kColumnMajor,
  kRowsReversed,
  kAllReversed,
  kOddAddress,  // Contiguous, from an odd address.
  kOddStride,   // One byte between rows.
};

inline constexpr std::array kLayouts{
    Layout::kContiguous,   Layout::kPaddedRows,  Layout::kEveryOtherColumn, Layout::kColumnMajor,
    Layout::kRowsReversed, Layout::kAllReversed, Layout::kOddAddress,       Layout::kOddStride};

// The bits of one element each.
using Row = std::vector<uint64_t>;

Row load_row(const tw_matrix& matrix, int64_t row);
void store_row(const tw_matrix& matrix, int64_t row, const Row& bits);

// Overwrites every element with ones, which is NaN in each float type.
void scribble(const tw_matrix& matrix);

class Array {
 public:
  Array() = default;
  // In the shared memory of `comm`, or in private memory if that is null.
  Array(tw_dtype dtype, int64_t rows, int64_t cols, Layout layout = Layout::kContiguous,
        const Comm* comm = nullptr);

  [[nodiscard]] const tw_matrix& matrix() const { return matrix_; }
  // The elements and the guards.
  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

  // Whether all bytes round and between the elements are as they were made.
  [[nodiscard]] bool guards_intact() const;

 private:
  std::vector<std::byte> private_;
  Buffer shared_;
  std::span<std::byte> bytes_;
  tw_matrix matrix_{};
};

}  // namespace tilewire::test
