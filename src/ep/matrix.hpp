// Checks the caller's matrices, and makes rows of those whose elements are not adjacent.
#pragma once

#include <cstdint>

#include "comm/communicator.hpp"
#include "tilewire/kernels/routes.hpp"
#include "tilewire/types.h"
#include "transports/shm/arena.hpp"

namespace tilewire::ep {

// A count that a matrix must have, and where it comes from.
struct Extent {
  int64_t count;
  const char* reason;
};

inline constexpr Extent kAnyRows{-1, ""};

// Returns `*matrix` once its shape and address are known to be good.
const tw_matrix& check_matrix(const char* name, const tw_matrix* matrix, Extent rows, Extent cols);
// The same for rows of the layer's type, and for weights, which may be absent (no rows).
const tw_matrix& check_rows(const char* name, const tw_matrix* matrix, Extent rows,
                            const kernels::Layer& layer);
tw_matrix check_weights(const tw_matrix* weights, Extent rows, const kernels::Layer& layer);

// Fails unless `out` can be written while `y` is read.
void check_writable(const tw_matrix& out, const tw_matrix& y);

struct Span {
  uintptr_t begin;
  uintptr_t end;
};

// The addresses that a matrix with rows reaches.
Span span_of(const tw_matrix& matrix);

// On a GPU, fails unless its kernels can use the matrix.
void check_memory(const Communicator& comm, const char* name, const tw_matrix& matrix);

// A matrix as Rows: in place if its elements are adjacent, or else through a block of the arena.
class DenseRows {
 public:
  DenseRows(const tw_matrix& matrix, Communicator& comm)
      : gpu_(comm.gpu()), caller_(matrix), dense_(matrix) {
    const auto element = static_cast<int64_t>(tw_dtype_size(matrix.dtype));
    if (matrix.col_stride == element || matrix.cols == 1 || matrix.rows == 0) return;
    block_ = comm.take(matrix.rows * matrix.cols * element);
    dense_ = {block_.data(), matrix.dtype,          matrix.rows,
              matrix.cols,   matrix.cols * element, element};
  }

  [[nodiscard]] const tw_matrix& matrix() const { return dense_; }
  [[nodiscard]] kernels::Rows rows() const {
    return {static_cast<char*>(dense_.data), dense_.row_stride};
  }

  void copy_in() const {
    if (block_) copy(dense_, caller_);
  }
  void copy_out() const {
    if (block_) copy(caller_, dense_);
  }

 private:
  void copy(const tw_matrix& target, const tw_matrix& source) const;

  Gpu* gpu_;
  tw_matrix caller_;
  tw_matrix dense_;
  shm::Block block_;
};

}  // namespace tilewire::ep
