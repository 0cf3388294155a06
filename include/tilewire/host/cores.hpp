// The Cores (see tilewire/kernels/core.hpp) that the library serves: a CPU thread, and a simulated
// core. A kernel may keep no reference to one between its steps.
#pragma once

#include <type_traits>

#include "tilewire/host/coherent.hpp"
#include "tilewire/host/services.hpp"
#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/serial_ops.hpp"

namespace tilewire::host {

template <class Server>
class ServedCore : public kernels::SerialOps {
 public:
  ServedCore(Identity identity, Server& server) : identity_(identity), server_(&server) {}

  [[nodiscard]] uint32_t index() const { return identity_.index; }
  [[nodiscard]] uint32_t count() const { return identity_.count; }
  [[nodiscard]] void* scratch() const { return identity_.scratch; }
  [[nodiscard]] int64_t now_ns() const { return server_->now_ns(); }

  void arrive() { server_->arrive(); }
  [[nodiscard]] bool all_arrived(kernels::Place place = TW_HERE) {
    return server_->all_arrived(place);
  }

  void copy(void* target, const void* source, size_t bytes, kernels::Place place = TW_HERE) {
    server_->copy(target, source, bytes, place);
  }
  void fan_out(void* const* targets, size_t count, const void* source, size_t bytes,
               kernels::Place place = TW_HERE) {
    server_->fan_out(targets, count, source, bytes, place);
  }
  bool sum(void* target, tw_dtype dtype, const tw_term* terms, size_t count, size_t elements,
           kernels::Use use, kernels::Place place = TW_HERE) {
    return server_->sum(target, dtype, terms, count, elements, use, place);
  }
  void quantize(void* target, tw_dtype packed, const void* source, tw_dtype dtype, size_t elements,
                kernels::Place place = TW_HERE) {
    server_->quantize(target, packed, source, dtype, elements, place);
  }
  void drain(kernels::Place place = TW_HERE) { server_->drain(place); }

 protected:
  [[nodiscard]] Server& server() const { return *server_; }

 private:
  Identity identity_;
  Server* server_;
};

class CpuCore : public ServedCore<Services>, public CoherentOps {
 public:
  using ServedCore::ServedCore;
};

class SimCore : public ServedCore<SimServices> {
 public:
  using Place = kernels::Place;
  using CopyFormat = kernels::Ascend950Format;
  using QueueFormat = kernels::Ascend950QueueFormat;
  using ServedCore::ServedCore;

  template <class T>
  T load(const T* source, Place place = TW_HERE) {
    static_assert(std::is_trivially_copyable_v<T>);
    T value{};
    server().load(static_cast<void*>(&value), static_cast<const void*>(source), sizeof(T), place);
    return value;
  }
  template <class T>
  void store(T* target, T value, Place place = TW_HERE) {
    static_assert(std::is_trivially_copyable_v<T>);
    server().store(static_cast<void*>(target), static_cast<const void*>(&value), sizeof(T), place);
  }
  void write_back(const void* data, size_t bytes, Place place = TW_HERE) {
    server().write_back(data, bytes, place);
  }
  void invalidate(const void* data, size_t bytes, Place place = TW_HERE) {
    server().invalidate(data, bytes, place);
  }

  uint64_t acquire(const uint64_t* word, Place place = TW_HERE) {
    return server().acquire(word, place);
  }
  bool reached(const uint64_t* word, uint64_t value, Place place = TW_HERE) {
    return server().reached(word, value, place);
  }
  void release(uint64_t* word, uint64_t value, Place place = TW_HERE) {
    server().release(word, value, place);
  }
  void doorbell(void* doorbell, uint32_t value, Place place = TW_HERE) {
    server().doorbell(doorbell, value, place);
  }
  static bool assist(void* /*doorbell*/) { return false; }
  void fault(const char* what, uint32_t code, Place place = TW_HERE) {
    server().fault(what, code, place);
  }
  // A simulated core never reorders its loads, but the CPU under it may.
  static void finish_loads() { CoherentOps::finish_loads(); }

  // The planning operations are SerialOps', once the simulator has seen what they touch.

  void zero(uint32_t* values, uint32_t count, Place place = TW_HERE) {
    writes(values, count, place);
    SerialOps::zero(values, count);
  }
  void add(uint32_t* target, const uint32_t* values, uint32_t count, Place place = TW_HERE) {
    reads(values, count, place);
    writes(target, count, place);
    SerialOps::add(target, values, count);
  }
  uint32_t scan(uint32_t* starts, const uint32_t* counts, uint32_t count, Place place = TW_HERE) {
    reads(counts, count, place);
    writes(starts, count, place);
    return SerialOps::scan(starts, counts, count);
  }
  uint32_t tally(const tw_matrix& ids, kernels::Range tokens, const kernels::Layer& layer,
                 kernels::Route* routes, uint32_t* counts, Place place = TW_HERE) {
    converts(ids, tokens, routes, place);
    writes(counts, layer.experts, place);
    return SerialOps::tally(ids, tokens, layer, routes, counts);
  }
  void number(kernels::Route* routes, size_t count, uint32_t* cursors, Place place = TW_HERE) {
    writes(routes, count, place);
    SerialOps::number(routes, count, cursors);
  }
  void widen(const tw_matrix& source, kernels::Range tokens, float* target, Place place = TW_HERE) {
    converts(source, tokens, target, place);
    SerialOps::widen(source, tokens, target);
  }

 private:
  template <class T>
  void reads(const T* data, size_t count, Place place) {
    server().touch(SimServices::Access::kRead, data, count * sizeof(T), place);
  }
  template <class T>
  void writes(T* data, size_t count, Place place) {
    server().touch(SimServices::Access::kWrite, data, count * sizeof(T), place);
  }
  // The rows `tokens` of a matrix become the same rows of a dense one.
  template <class T>
  void converts(const tw_matrix& source, kernels::Range tokens, T* target, Place place) {
    for (uint32_t token = tokens.begin; token < tokens.end; ++token) {
      for (int64_t col = 0; col < source.cols; ++col) {
        reads(kernels::element(source, token, col), tw_dtype_size(source.dtype), place);
      }
      writes(target + (token * source.cols), static_cast<size_t>(source.cols), place);
    }
  }
};

}  // namespace tilewire::host
