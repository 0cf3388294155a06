// A warp that executes its part of each order.
#pragma once

#include "tilewire/cuda/orders.cuh"
#include "tilewire/cuda/vectors.hpp"
#include "tilewire/kernels/serial_ops.hpp"

namespace tilewire::cuda {

// `Kinds` has the bits of the orders that may come.
template <uint32_t Kinds>
class Worker {
 public:
  __device__ explicit Worker(uint32_t index) : index_(index), turn_(index) {}

  __device__ void serve(Orders& orders) {
    for (uint32_t number = 0;; ++number) {
      Order& order = orders.take(number);
      const Order::Kind kind = order.kind;
      if (kind == Order::kEnd) return;
      if ((kind & Kinds & Order::kFanOut) != 0) fan_out(order.fan_out);
      if ((kind & Kinds & Order::kSum) != 0 && sum(order.sum)) atomicOr(&order.result, 1);
      if ((kind & Kinds & Order::kAddRows) != 0) add_rows(order.add_rows);
      if ((kind & Kinds & Order::kTally) != 0) tally(order.tally, order.result);
      if ((kind & Kinds & Order::kWiden) != 0) widen(order.widen);
      orders.finish(number);
    }
  }

 private:
  // The loads that a lane keeps in flight.
  static constexpr uint32_t kLoads = 8;
  static constexpr uint32_t kThreads = kWorkers * kLanes;

  [[nodiscard]] __device__ uint32_t thread() const { return (index_ * kLanes) + lane_index(); }

  // Rows are read once, so they go past the SM's own cache.
  __device__ static Vector load(const void* row, size_t index) {
    return kernels::same_bits<Vector>(__ldcg(static_cast<const uint4*>(row) + index));
  }
  __device__ static void store(void* row, size_t index, const Vector& vector) {
    __stcg(static_cast<uint4*>(row) + index, kernels::same_bits<uint4>(vector));
  }

  // Calls `body(first)` for this warp's pieces of `length` items. The lane's items of a piece are
  // `first + i * kLanes`, for i below `Width`. Pieces are dealt round the workers, going on where
  // the last order ended, so that short rows keep them all busy. An `alone` worker takes all.
  template <uint32_t Width, class Index, class Body>
  __device__ void for_pieces(Index length, bool alone, Body body) {
    const Index pieces = (length + (Width * kLanes) - 1) / (Width * kLanes);
    Index piece = alone ? 0 : turn_;
#pragma unroll 1
    for (; piece < pieces; piece += alone ? 1 : kWorkers) {
      body((piece * Width * kLanes) + lane_index());
    }
    if (!alone) turn_ = piece - pieces;
  }

  // What to load as a piece's item `i`. Past the end it is the last again, which spares a branch.
  template <class Index>
  __device__ static Index item(Index first, uint32_t i, Index length) {
    return kernels::smaller<Index>(first + (i * kLanes), length - 1);
  }

  template <class Item, uint32_t Width, class Load, class Store>
  __device__ void fan_out_items(const FanOut& order, Load load, Store store) {
    const size_t length = order.bytes / sizeof(Item);
    for_pieces<Width>(length, false, [&](size_t first) {
      Item items[Width];
#pragma unroll
      for (uint32_t i = 0; i < Width; ++i) items[i] = load(order.source, item(first, i, length));
#pragma unroll 1
      for (uint32_t j = 0; j < order.count; ++j) {
        void* target = order.targets[j];
#pragma unroll
        for (uint32_t i = 0; i < Width; ++i) {
          if (first + (i * kLanes) < length) store(target, first + (i * kLanes), items[i]);
        }
      }
    });
  }

  __device__ void fan_out(const FanOut& order) {
    if (order.vectors) {
      fan_out_items<Vector, 4>(
          order, [](const void* row, size_t i) { return load(row, i); },
          [](void* row, size_t i, const Vector& vector) { store(row, i, vector); });
    } else {
      fan_out_items<char, kLoads>(
          order, [](const void* row, size_t i) { return static_cast<const char*>(row)[i]; },
          [](void* row, size_t i, char byte) { static_cast<char*>(row)[i] = byte; });
    }
  }

  // Returns whether this lane saw an overflow.
  __device__ bool sum(const Sum& order) {
    // One worker makes all of a partial sum, because its type depends on every element.
    const bool alone = order.target.dtype != nullptr;
    if (alone) {
      const bool mine = turn_ == 0;
      turn_ = (mine ? kWorkers : turn_) - 1;
      if (!mine) return false;
    }
    bool overflow = false;
    if (!order.vectors) {
      overflow = sum_elements(order, order.target.narrow, order.dtype, alone);
    } else if (order.dtype == TW_FLOAT16) {
      overflow = sum_vectors<TW_FLOAT16>(order, alone);
    } else if (order.dtype == TW_BFLOAT16) {
      overflow = sum_vectors<TW_BFLOAT16>(order, alone);
    } else {
      overflow = sum_vectors<TW_FLOAT32>(order, alone);
    }
    if (!alone) return overflow;
    const bool wide = __any_sync(kAllLanes, overflow) != 0;
    if (wide) sum_elements(order, order.target.wide, TW_FLOAT32, true);
    if (lane_index() == 0) *order.target.dtype = wide ? TW_FLOAT32 : order.dtype;
    return false;
  }

  template <tw_dtype Type>
  __device__ bool sum_vectors(const Sum& order, bool alone) {
    if (order.count <= kLoads / 4) return sum_vectors<Type, 4>(order, alone);
    if (order.count <= kLoads / 2) return sum_vectors<Type, 2>(order, alone);
    return sum_vectors<Type, 1>(order, alone);
  }

  // Adds the `count` terms up to `last`, in order. All are loaded before the first is used.
  template <uint32_t Most, class Total, uint32_t Width>
  __device__ static void add_terms(Total (&sums)[Width], const tw_term* last, uint32_t count,
                                   uint32_t first, uint32_t length) {
    Vector vectors[Width];
#pragma unroll
    for (uint32_t i = 0; i < Width; ++i) vectors[i] = load(last->row, item(first, i, length));
    if constexpr (Most > 1) {
      if (count > 1) add_terms<Most - 1>(sums, last - 1, count - 1, first, length);
    }
    const float weight = last->weight;
#pragma unroll
    for (uint32_t i = 0; i < Width; ++i) sums[i].add(weight, vectors[i]);
  }

  template <tw_dtype Type, uint32_t Width>
  __device__ bool sum_vectors(const Sum& order, bool alone) {
    constexpr uint32_t kTerms = kLoads / Width;
    const auto length =
        static_cast<uint32_t>(order.elements * tw_dtype_size(Type) / sizeof(Vector));
    const uint32_t count = order.count;
    const tw_term* terms = order.terms;
    bool overflow = false;
    for_pieces<Width>(length, alone, [&](uint32_t first) {
      VectorSum<Type> sums[Width];
      uint32_t done = 0;
#pragma unroll 1
      do {
        const uint32_t batch = min(count - done, kTerms);
        add_terms<kTerms>(sums, terms + done + batch - 1, batch, first, length);
        done += kTerms;
      } while (Width == 1 && done < count);
#pragma unroll
      for (uint32_t i = 0; i < Width; ++i) {
        const Vector result = sums[i].rounded();
        overflow |= VectorSum<Type>::overflows(result);
        if (first + (i * kLanes) < length) store(order.target.narrow, first + (i * kLanes), result);
      }
    });
    return overflow;
  }

  __device__ bool sum_elements(const Sum& order, void* target, tw_dtype dtype, bool alone) {
    bool overflow = false;
    for_pieces<1>(order.elements, alone, [&](size_t i) {
      if (i >= order.elements) return;
      overflow |= kernels::SerialOps::sum_element(target, dtype, order.terms, order.count, i);
    });
    return overflow;
  }

  // A thread keeps to one column, so that it needs one atomic add.
  __device__ void add_rows(const AddRows& order) const {
    const uint32_t groups = max(kThreads / order.length, 1U);
    const uint32_t group = thread() / order.length;
    if (group >= min(groups, order.counts.rows)) return;
    for (uint32_t column = thread() % order.length; column < order.length; column += kThreads) {
      uint32_t total = 0;
      for (uint32_t row = group; row < order.counts.rows; row += 2 * kLoads * groups) {
#pragma unroll
        for (uint32_t i = 0; i < 2 * kLoads; ++i) {
          const uint32_t next = row + (i * groups);
          total += next < order.counts.rows ? __ldcg(order.counts.row(next) + column) : 0;
        }
      }
      atomicAdd(order.target + column, total);
    }
  }

  // Calls `body(index, token, slot)` for this thread's part of the rows `tokens` of a matrix.
  template <class Body>
  __device__ void for_slots(kernels::Range tokens, uint32_t slots, Body body) const {
    const uint64_t end = uint64_t{tokens.end} * slots;
#pragma unroll 1
    for (uint64_t next = (uint64_t{tokens.begin} * slots) + thread(); next < end;
         next += kThreads) {
      const auto index = static_cast<uint32_t>(next);
      body(index, index / slots, index % slots);
    }
  }

  __device__ void tally(const Tally& order, uint32_t& bad_route) const {
    for_slots(order.tokens, order.layer.top_k, [&](uint32_t index, uint32_t token, uint32_t slot) {
      kernels::Route route{};
      if (!order.layer.seat(kernels::read_id(order.ids, token, slot), route)) {
        atomicMin(&bad_route, index);
        return;
      }
      order.routes[index] = route;
      if (route.rank != kernels::kNoRank) atomicAdd(order.counts + route.row, 1);
    });
  }

  __device__ void widen(const Widen& order) const {
    const tw_matrix& source = order.source;
    for_slots(order.tokens, source.cols, [&](uint32_t index, uint32_t token, uint32_t slot) {
      order.target[index] =
          kernels::read_float(kernels::element(source, token, slot), source.dtype);
    });
  }

  uint32_t index_;
  uint32_t turn_;  // how many pieces go to other workers before this one's next
};

}  // namespace tilewire::cuda
