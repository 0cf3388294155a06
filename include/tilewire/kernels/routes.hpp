// What dispatch and combine know about a layer, and about where each token went.
#pragma once

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/floats.hpp"

namespace tilewire::kernels {

inline constexpr uint32_t kNoRank = UINT32_MAX;

// Where the row of one (token, slot) lies. An unused slot has kNoRank.
struct Route {
  uint32_t rank;
  uint32_t row;
};

// An expert's rank, and its position among all experts when they are sorted by rank and then id.
struct Seat {
  uint32_t rank;
  uint32_t position;
};

struct Layer {
  uint32_t experts;
  uint32_t top_k;
  size_t hidden;
  tw_dtype dtype;
  const TW_GLOBAL Seat* seats;               // [experts]
  const TW_GLOBAL uint32_t* first_position;  // [ranks + 1]

  [[nodiscard]] TW_FN size_t row_bytes() const { return hidden * tw_dtype_size(dtype); }

  // Gives `route` the rank of expert `id`, with its position in place of the row. False if `id` is
  // neither an expert nor -1.
  TW_FN bool seat(int64_t id, Route& route) const {
    route = {kNoRank, 0};
    if (static_cast<uint64_t>(id) >= experts) return id == -1;
    route = {seats[id].rank, seats[id].position};
    return true;
  }
};

// Rows whose elements are adjacent.
struct Rows {
  TW_GLOBAL char* data;
  int64_t stride;

  [[nodiscard]] TW_FN TW_GLOBAL char* row(uint32_t index) const { return data + (stride * index); }
};

// The address of one element of a matrix.
TW_FN TW_GLOBAL char* element(const tw_matrix& matrix, int64_t row, int64_t col) {
  return static_cast<TW_GLOBAL char*>(matrix.data) + (row * matrix.row_stride) +
         (col * matrix.col_stride);
}

// `matrix` holds int32 or int64.
TW_FN int64_t read_id(const tw_matrix& matrix, int64_t row, int64_t col) {
  const TW_GLOBAL char* id = element(matrix, row, col);
  return matrix.dtype == TW_INT32 ? read_unaligned<int32_t>(id) : read_unaligned<int64_t>(id);
}

}  // namespace tilewire::kernels
