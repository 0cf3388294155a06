#include "support/array.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace tilewire::test {
namespace {

constexpr int64_t kGuardBytes = 64;
// The same as scribble() writes, so an element that a call skips shows as NaN.
constexpr std::byte kGuard{0xff};

// Calls `visit(column, address, zero)`, where `zero` is an integer as wide as an element.
template <class Visit>
void for_each_element(const tw_matrix& matrix, int64_t row, const Visit& visit) {
  const auto walk = [&](auto zero) {
    std::byte* first = static_cast<std::byte*>(matrix.data) + row * matrix.row_stride;
    for (int64_t col = 0; col < matrix.cols; ++col)
      visit(col, first + col * matrix.col_stride, zero);
  };
  switch (tw_dtype_size(matrix.dtype)) {
    case 1:
      walk(uint8_t{});
      break;
    case 2:
      walk(uint16_t{});
      break;
    case 4:
      walk(uint32_t{});
      break;
    default:
      walk(uint64_t{});
  }
}

void set_strides(tw_matrix& matrix, Layout layout) {
  const int64_t element = matrix.col_stride;
  switch (layout) {
    case Layout::kContiguous:
    case Layout::kOddAddress:
      break;
    case Layout::kPaddedRows:
      matrix.row_stride += 3 * element;
      break;
    case Layout::kEveryOtherColumn:
      matrix.row_stride *= 2;
      matrix.col_stride *= 2;
      break;
    case Layout::kColumnMajor:
      matrix.row_stride = element;
      matrix.col_stride = std::max<int64_t>(matrix.rows, 1) * element;
      break;
    case Layout::kAllReversed:
      matrix.col_stride *= -1;
      [[fallthrough]];
    case Layout::kRowsReversed:
      matrix.row_stride *= -1;
      break;
    case Layout::kOddStride:
      matrix.row_stride += 1;
      break;
  }
}

}  // namespace

Row load_row(const tw_matrix& matrix, int64_t row) {
  Row bits(matrix.cols);
  for_each_element(matrix, row, [&](int64_t col, const std::byte* address, auto element) {
    std::memcpy(&element, address, sizeof(element));
    bits[col] = element;
  });
  return bits;
}

void store_row(const tw_matrix& matrix, int64_t row, const Row& bits) {
  for_each_element(matrix, row, [&](int64_t col, std::byte* address, auto element) {
    element = static_cast<decltype(element)>(bits[col]);
    std::memcpy(address, &element, sizeof(element));
  });
}

void scribble(const tw_matrix& matrix) {
  const Row ones(matrix.cols, ~uint64_t{0});
  for (int64_t row = 0; row < matrix.rows; ++row) store_row(matrix, row, ones);
}

Array::Array(tw_dtype dtype, int64_t rows, int64_t cols, Layout layout, const Comm* comm)
    : matrix_(tw_matrix_of(nullptr, dtype, rows, cols)) {
  set_strides(matrix_, layout);
  const int64_t down = std::max<int64_t>(rows - 1, 0) * matrix_.row_stride;
  const int64_t across = std::max<int64_t>(cols - 1, 0) * matrix_.col_stride;
  const size_t bytes = std::abs(down) + std::abs(across) + tw_dtype_size(dtype) + 2 * kGuardBytes;
  if (comm != nullptr) {
    shared_ = comm->alloc(bytes);
    bytes_ = {shared_.data<std::byte>(), bytes};
  } else {
    private_.resize(bytes);
    bytes_ = private_;
  }
  std::ranges::fill(bytes_, kGuard);
  const int64_t first = kGuardBytes + std::max<int64_t>(-down, 0) + std::max<int64_t>(-across, 0);
  matrix_.data = &bytes_[layout == Layout::kOddAddress ? first + 1 : first];
}

bool Array::guards_intact() const {
  std::vector<std::byte> copy(bytes_.begin(), bytes_.end());
  tw_matrix elements = matrix_;
  elements.data = &copy[static_cast<std::byte*>(matrix_.data) - bytes_.data()];
  scribble(elements);
  return std::ranges::all_of(copy, [](std::byte byte) { return byte == kGuard; });
}

}  // namespace tilewire::test
