// The bulk operations of a Core, as plain loops. They define the results bit for bit (but for the
// payloads of NaNs): a Core derives from this and replaces those that its hardware does faster.
#pragma once

#include <math.h>
#include <string.h>

#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/floats.hpp"
#include "tilewire/kernels/packed.hpp"
#include "tilewire/kernels/routes.hpp"

namespace tilewire::kernels {

inline constexpr uint32_t kNoBadRoute = UINT32_MAX;

struct SerialOps {
  TW_FN static void copy(TW_GLOBAL void* target, const TW_GLOBAL void* source, size_t bytes,
                         Place /*place*/ = {}) {
    memcpy(target, source, bytes);
  }

  // Copies one row to each of `count` targets.
  TW_FN static void fan_out(TW_GLOBAL void* const* targets, size_t count,
                            const TW_GLOBAL void* source, size_t bytes) {
    for (size_t i = 0; i < count; ++i) copy(targets[i], source, bytes);
  }

  // The weighted sum of `terms`, in order, in FP32, rounded once. Returns whether a 16-bit `dtype`
  // got an element that is not finite. Terms may be packed, except on a GPU.
  TW_FN static bool sum(TW_GLOBAL void* target, tw_dtype dtype, const tw_term* terms, size_t count,
                        size_t elements, Use /*use*/) {
    bool overflow = false;
    for (size_t i = 0; i < elements; ++i) {
      overflow |= sum_element<true>(target, dtype, terms, count, i, elements);
    }
    return overflow;
  }

  // Only packed terms need `elements`.
  template <bool AnyPacked = false>
  TW_FN static bool sum_element(TW_GLOBAL void* target, tw_dtype dtype, const tw_term* terms,
                                size_t count, size_t index, size_t elements = 0) {
    float total = count == 0 ? 0.0F : -0.0F;  // Only -0 leaves the sign of a zero addend alone.
    for (size_t j = 0; j < count; ++j) {
      if (AnyPacked && is_packed(terms[j].dtype)) {
        total = packing::add(total, terms[j], elements, index);
        continue;
      }
      const auto* row = static_cast<const TW_GLOBAL char*>(terms[j].row);
      const float value = read_float(row + (index * tw_dtype_size(terms[j].dtype)), terms[j].dtype);
      total = fmaf(terms[j].weight, value, total);
    }
    write_float(at<char>(target, index * tw_dtype_size(dtype)), dtype, total);
    return dtype != TW_FLOAT32 &&
           (same_bits<uint32_t>(total) & kMagnitudeMask) >= overflow_bits(dtype);
  }

  // Writes the packed_bytes() of a packed row, from one of float16, bfloat16 or float32. A GPU
  // lacks this.
  TW_FN static void quantize(TW_GLOBAL void* target, tw_dtype packed, const TW_GLOBAL void* source,
                             tw_dtype dtype, size_t elements) {
    packing::write_frame(target, packed, elements);
    for (size_t group = 0; group < scale_count(packed, elements); ++group) {
      packing::write_group(target, packed, source, dtype, elements, group);
    }
  }

  // A hint to the coming sum: the terms of the one after it, whose rows a core may start to fetch.
  // The list must stay as it is until the coming sum returns.
  TW_FN static void foresee(const tw_term* /*terms*/, size_t /*count*/) {}

  TW_FN static void drain() {}

  // The operations below are for planning. All but widen are complete when they return.

  TW_FN static void zero(TW_GLOBAL uint32_t* values, uint32_t count) {
    memset(values, 0, count * sizeof(uint32_t));
  }

  TW_FN static void add(TW_GLOBAL uint32_t* __restrict target,
                        const TW_GLOBAL uint32_t* __restrict values, uint32_t count) {
    for (uint32_t i = 0; i < count; ++i) target[i] += values[i];
  }

  // Adds to each of `starts` the sum of the `counts` before it, and returns the sum of all.
  TW_FN static uint32_t scan(TW_GLOBAL uint32_t* __restrict starts,
                             const TW_GLOBAL uint32_t* __restrict counts, uint32_t count) {
    uint32_t total = 0;
    for (uint32_t i = 0; i < count; ++i) {
      starts[i] += total;
      total += counts[i];
    }
    return total;
  }

  // Adds the routes of `tokens` to `counts`, by position, and gives each route its rank, with the
  // position in place of the row. Returns the first route whose id is out of range, or kNoBadRoute.
  TW_FN static uint32_t tally(const tw_matrix ids, Range tokens, const Layer layer,
                              TW_GLOBAL Route* routes, TW_GLOBAL uint32_t* counts) {
    uint32_t index = tokens.begin * layer.top_k;
    for (uint32_t token = tokens.begin; token < tokens.end; ++token) {
      for (uint32_t slot = 0; slot < layer.top_k; ++slot, ++index) {
        Route route{};
        if (!layer.seat(read_id(ids, token, slot), route)) return index;
        routes[index] = route;
        if (route.rank != kNoRank) ++counts[route.row];
      }
    }
    return kNoBadRoute;
  }

  // Turns the position in each route into a row: the next one, by that position's cursor.
  TW_FN static void number(TW_GLOBAL Route* routes, size_t count, TW_GLOBAL uint32_t* cursors) {
    for (size_t i = 0; i < count; ++i) {
      if (routes[i].rank != kNoRank) routes[i].row = cursors[routes[i].row]++;
    }
  }

  // Converts the rows `tokens` of a float matrix into the same rows of a dense FP32 one.
  TW_FN static void widen(const tw_matrix source, Range tokens, TW_GLOBAL float* target) {
    target += tokens.begin * source.cols;
    for (uint32_t token = tokens.begin; token < tokens.end; ++token) {
      for (int64_t slot = 0; slot < source.cols; ++slot) {
        *target++ = read_float(element(source, token, slot), source.dtype);
      }
    }
  }
};

}  // namespace tilewire::kernels
