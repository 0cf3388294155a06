// The memory accesses of a Core (see tilewire/kernels/core.hpp) on a CPU, whose caches are
// coherent.
#pragma once

#include "tilewire/host/doorbell.hpp"
#include "tilewire/kernels/core.hpp"

namespace tilewire::host {

struct CoherentOps : DoorbellOps {
  using Place = kernels::Place;

  template <class T>
  static T load(const T* source, Place /*place*/ = {}) {
    return *source;
  }
  template <class T>
  static void store(T* target, T value, Place /*place*/ = {}) {
    *target = value;
  }

  // Kernels name the partner of each of these four where they use it.
  static uint64_t acquire(const uint64_t* word, Place /*place*/ = {}) {
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
  }
  static bool reached(const uint64_t* word, uint64_t value, Place /*place*/ = {}) {
    return acquire(word) >= value;
  }
  // NOLINTNEXTLINE(readability-non-const-parameter): the builtin writes it
  static void release(uint64_t* word, uint64_t value, Place /*place*/ = {}) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
  }
  static void finish_loads() { __atomic_thread_fence(__ATOMIC_ACQUIRE); }

  static void write_back(const void* /*data*/, size_t /*bytes*/, Place /*place*/ = {}) {}
  static void invalidate(const void* /*data*/, size_t /*bytes*/, Place /*place*/ = {}) {}
};

}  // namespace tilewire::host
