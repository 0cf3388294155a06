// A block of a GPU as a Core (see tilewire/kernels/core.hpp). All lanes of its first warp run the
// kernel with the same values, except in the loops of kernels/lanes.hpp, where each takes a turn.
#pragma once

#include <cuda/atomic>

#include "tilewire/cuda/frame.hpp"
#include "tilewire/cuda/orders.cuh"
#include "tilewire/cuda/vectors.hpp"
#include "tilewire/kernels/copy_formats.hpp"
#include "tilewire/kernels/lanes.hpp"
#include "tilewire/kernels/serial_ops.hpp"

namespace tilewire::cuda {

using kernels::Place;

// A word that peers or the host use too, and one of this rank's blocks alone.
template <class T>
__device__ auto system_word(const T* word) {
  return ::cuda::atomic_ref<T, ::cuda::thread_scope_system>(*const_cast<T*>(word));
}
template <class T>
__device__ auto device_word(const T* word) {
  return ::cuda::atomic_ref<T, ::cuda::thread_scope_device>(*const_cast<T*>(word));
}

// What a lane may do on its own. An acquire makes the SM's cache fit for later plain loads.
struct Lane {
  template <class T>
  __device__ static T load(const T* source, Place = {}) {
    return *source;
  }
  template <class T>
  __device__ static void store(T* target, T value, Place = {}) {
    *target = value;
  }
  __device__ static void write_back(const void*, size_t, Place = {}) {}
  __device__ static void invalidate(const void*, size_t, Place = {}) {}

  // Kernels name the partner of each of these three where they use it.
  __device__ static uint64_t acquire(const uint64_t* word, Place = {}) {
    return system_word(word).load(::cuda::memory_order_acquire);
  }
  __device__ static bool reached(const uint64_t* word, uint64_t value, Place = {}) {
    return acquire(word) >= value;
  }
  __device__ static void release(uint64_t* word, uint64_t value, Place = {}) {
    system_word(word).store(value, ::cuda::memory_order_release);
  }

  __device__ static void copy(void* target, const void* source, size_t bytes, Place = {}) {
    auto* to = static_cast<char*>(target);
    const auto* from = static_cast<const char*>(source);
    auto left = static_cast<uint32_t>(bytes);
    if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 8 == 0) {
      copy_items<uint64_t, 8>(to, from, left);
      copy_items<uint32_t, 1>(to, from, left);
    }
    copy_items<char, 1>(to, from, left);
  }
  __device__ static uint32_t scan(uint32_t* starts, const uint32_t* counts, uint32_t count) {
    return kernels::SerialOps::scan(starts, counts, count);
  }
  __device__ static void drain() {}

 private:
  // Loads a batch before it stores any, since the compiler must assume that they overlap.
  template <class Item, uint32_t Batch>
  __device__ static void copy_items(char*& to, const char*& from, uint32_t& left) {
#pragma unroll 1
    while (left >= sizeof(Item)) {
      const uint32_t count = min(left / uint32_t{sizeof(Item)}, Batch);
      Item items[Batch] = {};
#pragma unroll
      for (uint32_t i = 0; i < Batch; ++i) {
        if (i < count) items[i] = reinterpret_cast<const Item*>(from)[i];
      }
#pragma unroll
      for (uint32_t i = 0; i < Batch; ++i) {
        if (i < count) reinterpret_cast<Item*>(to)[i] = items[i];
      }
      to += count * sizeof(Item);
      from += count * sizeof(Item);
      left -= count * sizeof(Item);
    }
  }
};

class Core {
 public:
  // What sum returns. Asking waits for the sum, so ask before the next bulk operation or never.
  class Overflow {
   public:
    __device__ Overflow(Core& core, const Order& order) : core_(core), order_(order) {}
    __device__ operator bool() const {
      core_.drain();
      return order_.result != 0;
    }

   private:
    Core& core_;
    const Order& order_;
  };

  __device__ Core(const Frame& frame, Orders& orders, void* scratch)
      : frame_(frame), orders_(orders), scratch_(scratch) {}
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;
  __device__ ~Core() {
    draft(Order::kEnd);
    give();
    // Relaxed: the launch's end orders it.
    if (index() == 0 && lane_index() == 0 && awaited_arrivals_ != 0) {
      device_word(&frame_.control()->arrivals)
          .fetch_sub(awaited_arrivals_, ::cuda::memory_order_relaxed);
    }
  }

  __device__ static uint32_t index() { return blockIdx.x; }
  __device__ static uint32_t count() { return gridDim.x; }
  __device__ void* scratch() const { return scratch_; }
  __device__ static int64_t now_ns() {
    return by_one_lane([] { return static_cast<int64_t>(::cuda::ptx::get_sreg_globaltimer()); });
  }

  // Lets one lane do `action` for all, after all that they did before.
  template <class Action>
  __device__ static auto by_one_lane(Action action) -> decltype(action()) {
    __syncwarp();
    if constexpr (::cuda::std::is_void_v<decltype(action())>) {
      if (lane_index() == 0) action();
      __syncwarp();
    } else {
      decltype(action()) result{};
      if (lane_index() == 0) result = action();
      __syncwarp();
      return __shfl_sync(kAllLanes, result, 0);
    }
  }

  template <class T>
  __device__ static T load(const T* source, Place = {}) {
    return *source;
  }
  template <class T>
  __device__ static void store(T* target, T value, Place = {}) {
    by_one_lane([&] { *target = value; });
  }
  __device__ static void write_back(const void*, size_t, Place = {}) {}
  __device__ static void invalidate(const void*, size_t, Place = {}) {}

  __device__ static uint64_t acquire(const uint64_t* word, Place = {}) {
    return by_one_lane([&] { return Lane::acquire(word); });
  }
  __device__ static bool reached(const uint64_t* word, uint64_t value, Place = {}) {
    return acquire(word) >= value;
  }
  __device__ static void release(uint64_t* word, uint64_t value, Place = {}) {
    by_one_lane([&] { Lane::release(word, value); });
  }
  // A worker has its loads' values before it finishes an order.
  __device__ void finish_loads() { drain(); }

  __device__ void arrive() {
    if (index() == 0) {
      awaited_arrivals_ += count() - 1;
      return;
    }
    // Release: pairs with the acquire in all_arrived. The leader's release then reaches the peers.
    by_one_lane([&] {
      device_word(&frame_.control()->arrivals).fetch_add(1, ::cuda::memory_order_release);
    });
  }
  __device__ bool all_arrived(Place = {}) const {
    // Acquire: pairs with the release in arrive.
    return count() == 1 ||
           by_one_lane([&] {
             return device_word(&frame_.control()->arrivals).load(::cuda::memory_order_acquire);
           }) == awaited_arrivals_;
  }

  __device__ void copy(void* target, const void* source, size_t bytes, Place = {}) {
    fan_out(1, source, bytes, nullptr, [&](uint32_t) { return target; });
  }
  __device__ void fan_out(void* const* targets, size_t count, const void* source, size_t bytes) {
    if (count != 0) fan_out(count, source, bytes, targets, [&](uint32_t i) { return targets[i]; });
  }
  __device__ Overflow sum(void* target, tw_dtype dtype, const tw_term* terms, size_t count,
                          size_t elements, kernels::Use) {
    return {*this, sum({nullptr, target, nullptr}, dtype, terms, count, elements)};
  }
  // A GPU has no copy engine of this kind, so its channels make plain copies and never ring.
  using CopyFormat = kernels::CpuFormat;
  __device__ static void doorbell(void*, uint32_t, Place = {}) {}
  __device__ static bool assist(void*) { return false; }
  __device__ static void foresee(const tw_term*, size_t) {}
  __device__ void drain(Place = {}) {
    if (pending_) orders_.await(given_ - 1);
    pending_ = false;
  }

  __device__ static void zero(uint32_t* values, uint32_t count) {
    __syncwarp();
#pragma unroll 1
    for (uint32_t i = lane_index(); i < count; i += kLanes) values[i] = 0;
    __syncwarp();
  }

  __device__ static void add(uint32_t* target, const uint32_t* values, uint32_t count) {
    by_one_lane([&] { kernels::SerialOps::add(target, values, count); });
  }
  __device__ static uint32_t scan(uint32_t* starts, const uint32_t* counts, uint32_t count) {
    return by_one_lane([&] { return Lane::scan(starts, counts, count); });
  }

  __device__ uint32_t tally(const tw_matrix& ids, kernels::Range tokens,
                            const kernels::Layer& layer, kernels::Route* routes, uint32_t* counts) {
    Order& order = draft(Order::kTally, kernels::kNoBadRoute);
    if (lane_index() == 0) order.tally = {ids, tokens, layer, routes, counts};
    give();
    drain();
    return order.result;
  }

  __device__ static void number(kernels::Route* routes, size_t count, uint32_t* cursors) {
    const uint32_t lower_lanes = (1U << lane_index()) - 1;
#pragma unroll 1
    for (size_t i = lane_index(); i < count + lane_index(); i += kLanes) {
      const kernels::Route route = i < count ? routes[i] : kernels::Route{kernels::kNoRank, 0};
      const bool used = route.rank != kernels::kNoRank;
      const uint32_t rivals = __match_any_sync(kAllLanes, used ? route.row : UINT32_MAX);
      const uint32_t next = used ? cursors[route.row] : 0;
      __syncwarp();
      if (used) routes[i].row = next + __popc(rivals & lower_lanes);
      if (used && (rivals & lower_lanes) == 0) cursors[route.row] = next + __popc(rivals);
      __syncwarp();
    }
  }

  __device__ void widen(const tw_matrix& source, kernels::Range tokens, float* target) {
    Order& order = draft(Order::kWiden);
    if (lane_index() == 0) order.widen = {source, tokens, target};
    give();
  }

  // The overloads of kernels/lanes.hpp.

  template <class Body>
  __device__ friend void each(Core&, uint32_t count, Body body) {
    Lane lane;
    __syncwarp();
#pragma unroll 1
    for (uint32_t i = lane_index(); i < count; i += kLanes) body(lane, i);
    __syncwarp();
  }

  template <class Predicate>
  __device__ friend uint32_t first_that(Core&, kernels::Range range, Predicate holds) {
    Lane lane;
    __syncwarp();
#pragma unroll 1
    for (; range.begin < range.end; range.begin += kLanes) {
      const uint32_t i = range.begin + lane_index();
      const uint32_t found = __ballot_sync(kAllLanes, i < range.end && holds(lane, i));
      __syncwarp();  // What one lane has acquired holds for all.
      if (found != 0) return range.begin + __ffs(found) - 1;
    }
    return range.end;
  }

  template <class Item, class Make>
  __device__ friend uint32_t collect(Core&, uint32_t count, Item* list, Make make) {
    Lane lane;
    uint32_t length = 0;
    __syncwarp();
#pragma unroll 1
    for (uint32_t i = lane_index(); i < count + lane_index(); i += kLanes) {
      Item item{};
      const bool made = i < count && make(lane, i, item);
      const uint32_t makers = __ballot_sync(kAllLanes, made);
      if (made) list[length + __popc(makers & ((1U << lane_index()) - 1))] = item;
      length += __popc(makers);
    }
    __syncwarp();
    return length;
  }

  __device__ friend void add_rows(Core& core, uint32_t* target, kernels::CountRows counts,
                                  uint32_t length) {
    if (counts.rows == 0) return;
    Order& order = core.draft(Order::kAddRows);
    if (lane_index() == 0) order.add_rows = {target, counts, length};
    core.give();
  }

  __device__ friend void finish_adding(Core& core) { core.drain(); }

  __device__ friend void sum_part(Core& core, kernels::PartialSum target, tw_dtype dtype,
                                  const tw_term* terms, size_t count, size_t elements) {
    core.sum(target, dtype, terms, count, elements);
  }

 private:
  __device__ static bool suits_vectors(const void* row) {
    return reinterpret_cast<uintptr_t>(row) % sizeof(Vector) == 0 && __isGlobal(row) != 0;
  }

  __device__ Order& draft(Order::Kind kind, uint32_t result = 0) {
    Order& order = orders_.draft(given_);
    if (lane_index() == 0) {
      order.kind = kind;
      order.result = result;
    }
    return order;
  }

  __device__ void give() {
    orders_.give(given_++);
    pending_ = true;
  }

  template <class Target>
  __device__ void fan_out(uint32_t count, const void* source, size_t bytes, void* const* targets,
                          Target target) {
    FanOut& order = draft(Order::kFanOut).fan_out;
    const bool listed = count <= kListedRows;
    bool vectors = suits_vectors(source) && bytes % sizeof(Vector) == 0;
#pragma unroll 1
    for (uint32_t i = lane_index(); i < count; i += kLanes) {
      void* row = target(i);
      vectors &= suits_vectors(row);
      if (listed) order.listed[i] = row;
    }
    vectors = __all_sync(kAllLanes, vectors) != 0;
    if (lane_index() == 0) {
      order.source = source;
      order.bytes = bytes;
      order.targets = listed ? order.listed : targets;
      order.count = count;
      order.vectors = vectors;
    }
    give();
    if (!listed) drain();
  }

  __device__ Order& sum(kernels::PartialSum target, tw_dtype dtype, const tw_term* terms,
                        uint32_t count, size_t elements) {
    Order& whole = draft(Order::kSum);
    Sum& order = whole.sum;
    const bool listed = count <= kListedRows;
    const size_t bytes = elements * (dtype == TW_FLOAT32 ? 4 : 2);
    bool vectors = count != 0 && suits_vectors(target.narrow) && bytes % sizeof(Vector) == 0 &&
                   bytes <= UINT32_MAX;
#pragma unroll 1
    for (uint32_t i = lane_index(); i < count; i += kLanes) {
      const tw_term term = terms[i];
      vectors &= suits_vectors(term.row) && term.dtype == dtype;
      if (listed) order.listed[i] = term;
    }
    vectors = __all_sync(kAllLanes, vectors) != 0;
    if (lane_index() == 0) {
      order.target = target;
      order.elements = elements;
      order.terms = listed ? order.listed : terms;
      order.count = count;
      order.dtype = dtype;
      order.vectors = vectors;
    }
    give();
    if (!listed) drain();
    return whole;
  }

  const Frame& frame_;
  Orders& orders_;
  void* scratch_;
  uint32_t given_ = 0;
  uint32_t awaited_arrivals_ = 0;
  bool pending_ = false;
};

// Relaxed: the release that follows orders it, or the launch's end.
__device__ inline void set_word(Lane&, uint64_t* word, uint64_t value) {
  system_word(word).store(value, ::cuda::memory_order_relaxed);
}
__device__ inline void set_word(Core&, uint64_t* word, uint64_t value) {
  Lane lane;
  Core::by_one_lane([&] { set_word(lane, word, value); });
}

}  // namespace tilewire::cuda
