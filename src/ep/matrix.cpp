#include "ep/matrix.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/dtype.hpp"
#include "base/error.hpp"

namespace tilewire::ep {
namespace {

// In tiles, so that a transposed matrix is read and written a line at a time.
template <size_t Bytes>
void copy_elements(const tw_matrix target, const tw_matrix source) {
  constexpr int64_t kTile = kernels::kLineBytes / Bytes;
  for (int64_t top = 0; top < source.rows; top += kTile) {
    for (int64_t left = 0; left < source.cols; left += kTile) {
      const int64_t right = std::min(left + kTile, source.cols);
      for (int64_t row = top; row < std::min(top + kTile, source.rows); ++row) {
        for (int64_t col = left; col < right; ++col) {
          std::memcpy(kernels::element(target, row, col), kernels::element(source, row, col),
                      Bytes);
        }
      }
    }
  }
}

// Each axis as (bytes from one element to the next, elements).
std::array<std::pair<uint64_t, uint64_t>, 2> axes_of(const tw_matrix& matrix) {
  const auto magnitude = [](int64_t stride) {
    return stride < 0 ? 0 - static_cast<uint64_t>(stride) : static_cast<uint64_t>(stride);
  };
  return {
      {{magnitude(matrix.row_stride), matrix.rows}, {magnitude(matrix.col_stride), matrix.cols}}};
}

}  // namespace

const tw_matrix& check_matrix(const char* name, const tw_matrix* matrix, Extent rows, Extent cols) {
  if (matrix == nullptr) reject("{} is NULL", name);
  if (matrix->rows < 0) reject("{} has {} rows", name, matrix->rows);
  if (rows.count >= 0 && matrix->rows != rows.count) {
    reject("{} has shape [{}, {}], but must have {} rows ({})", name, matrix->rows, matrix->cols,
           rows.count, rows.reason);
  }
  if (matrix->cols != cols.count) {
    reject("{} has shape [{}, {}], but must have {} columns ({})", name, matrix->rows, matrix->cols,
           cols.count, cols.reason);
  }
  if (matrix->data == nullptr && matrix->rows != 0)
    reject("{} has rows, but its data is NULL", name);
  return *matrix;
}

const tw_matrix& check_rows(const char* name, const tw_matrix* matrix, Extent rows,
                            const kernels::Layer& layer) {
  check_matrix(name, matrix, rows, {static_cast<int64_t>(layer.hidden), "hidden"});
  if (matrix->dtype != layer.dtype) {
    reject("{} is {}, but the layer's dtype is {}", name, dtype_name(matrix->dtype),
           dtype_name(layer.dtype));
  }
  return *matrix;
}

tw_matrix check_weights(const tw_matrix* weights, Extent rows, const kernels::Layer& layer) {
  if (weights == nullptr) return {};
  check_matrix("weights", weights, rows, {layer.top_k, "top_k"});
  if (!is_row_type(weights->dtype) && weights->dtype != TW_FLOAT64) {
    reject("weights is {}, but must be of a float type", dtype_name(weights->dtype));
  }
  return *weights;
}

Span span_of(const tw_matrix& matrix) {
  Span span{reinterpret_cast<uintptr_t>(matrix.data), reinterpret_cast<uintptr_t>(matrix.data)};
  // Unsigned, so a negative stride wraps round to the right place.
  (matrix.row_stride < 0 ? span.begin : span.end) +=
      static_cast<uintptr_t>(matrix.row_stride) * (matrix.rows - 1);
  (matrix.col_stride < 0 ? span.begin : span.end) +=
      static_cast<uintptr_t>(matrix.col_stride) * (matrix.cols - 1);
  span.end += tw_dtype_size(matrix.dtype);
  return span;
}

void check_writable(const tw_matrix& out, const tw_matrix& y) {
  if (out.rows == 0) return;
  auto axes = axes_of(out);
  if (axes[1] < axes[0]) std::swap(axes[0], axes[1]);
  uint64_t covered = tw_dtype_size(out.dtype);
  for (const auto& [stride, count] : axes) {
    if (count > 1 && stride < covered) reject("out has elements that overlap each other");
    covered += stride * (count - 1);
  }
  if (y.rows == 0) return;
  const Span written = span_of(out);
  const Span read = span_of(y);
  if (written.begin < read.end && read.begin < written.end) {
    reject("out overlaps y, which is read while out is written");
  }
}

void check_memory(const Communicator& comm, const char* name, const tw_matrix& matrix) {
  Gpu* gpu = comm.gpu();
  if (gpu == nullptr || matrix.rows == 0) return;
  const Span span = span_of(matrix);
  gpu->check_holds(name, span.begin, span.end);
}

void DenseRows::copy(const tw_matrix& target, const tw_matrix& source) const {
  if (gpu_ != nullptr) {
    gpu_->restride(target, source);
    return;
  }
  (source.dtype == TW_FLOAT32 ? copy_elements<4> : copy_elements<2>)(target, source);
}

}  // namespace tilewire::ep
