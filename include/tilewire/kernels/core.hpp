// What every kernel is written over. Kernel headers are C++17 without allocation, exceptions or
// virtual calls, so that device compilers accept them.
//
// A *Core* is one executor of a rank: a CPU thread, a block, a vector core. All cores of a rank run
// the same kernel, each with its own kernel object, which the arguments outlive. A Core provides:
//
//   index(), count()              this core among its rank's; core 0 leads
//   now_ns()                      a monotonic clock
//   scratch()                     private memory, 64-byte aligned, as large as the kernel asks
//   load(p), store(p, v)          plain accesses, through the core's cache
//   write_back(p, n)              publishes plain stores, in whole lines; empty on a CPU
//   invalidate(p, n)              makes later loads see what is published by now; empty on a CPU
//   acquire(w), release(w, v)     ordered accesses to a 64-bit control word, past the cache
//   reached(w, v)                 acquire(w) >= v: the form of every wait
//   finish_loads()                keeps earlier loads, bulk ones too, ahead of later ones
//   arrive(), all_arrived()       a barrier among the rank's cores, which only the leader polls
//   stopped(), idle(ns), busy()   for run(): whether to give up, and how to pass the time
//   doorbell(d, v)                gives an engine its ring's new tail, after earlier write-backs
//   assist(d)                     does some of that ring's work if its engine has no core of its
//                                 own, and says whether it did; whoever polls a record calls it
//   CopyFormat                    its copy engine's entries: see copy_formats.hpp
//   QueueFormat                   its queue pairs' entries: see queue_formats.hpp
//   bulk operations               those of SerialOps, which states what each computes
//
// Bulk operations go past the cache too, and write exactly their bytes: write_back comes before one
// reads plain stores, and invalidate before plain loads of what one wrote. Scratch needs neither.
// Those that write rows (copy, fan_out, sum, quantize, widen) may run on, in any order, until
// drain(). They have read their lists of targets and terms when they return. A launch starts with
// clean caches, and a kernel is done only when it has written back and drained all that it wrote.
//
// Accesses, doorbell() and copy() take a Place as an optional last argument.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "tilewire/types.h"

// A device's Core may define these first: the qualifier of kernel functions, and the address space
// of pointers into device memory.
#ifndef TW_FN
#ifdef __CUDACC__
#define TW_FN __host__ __device__ inline
#else
#define TW_FN inline
#endif
#endif
#ifndef TW_GLOBAL
#define TW_GLOBAL
#endif
// As a default argument: the caller's Place.
#ifndef TW_HERE
#define TW_HERE {__builtin_FILE(), __builtin_LINE()}
#endif

namespace tilewire::kernels {

inline constexpr size_t kLineBytes = 64;

// A kernel's step() never blocks, so one core can interleave several kernels.
enum class Step : uint8_t { kBlocked, kAdvanced, kDone };

// A line of a kernel's source. Only the simulator looks at it, to report a fault or to drop a step.
// A helper passes its caller's on, so that each use of it is told apart.
struct Place {
  const char* file;
  int line;
};

// When a written row will be read: rows for later may bypass the cache.
enum class Use : uint8_t { kSoon, kLater };

template <class T>
TW_FN constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TW_FN constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

TW_FN constexpr size_t round_up(size_t value, size_t unit) {
  return (value + unit - 1) / unit * unit;
}

struct Range {
  uint32_t begin;
  uint32_t end;
};

// This core's part of `whole`.
template <class Core>
TW_FN Range share(const Core& core, Range whole) {
  if (core.count() == 1) return whole;
  const uint64_t length = whole.end - whole.begin;
  return {whole.begin + static_cast<uint32_t>(length * core.index() / core.count()),
          whole.begin + static_cast<uint32_t>(length * (core.index() + 1) / core.count())};
}

template <class T>
TW_FN TW_GLOBAL T* at(TW_GLOBAL void* base, size_t offset) {
  return reinterpret_cast<TW_GLOBAL T*>(static_cast<TW_GLOBAL char*>(base) + offset);
}

// Hands out line-aligned offsets for arrays that lie one after another.
class Packer {
 public:
  template <class T>
  TW_FN constexpr size_t place(size_t count) {
    const size_t offset = bytes_;
    bytes_ += round_up(count * sizeof(T), kLineBytes);
    return offset;
  }
  [[nodiscard]] TW_FN constexpr size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
};

enum class Ending : uint8_t { kDone, kStopped, kTimedOut };

// Gives a kernel up when one wait outlasts `timeout_ns`, or its core is stopped.
class Watchdog {
 public:
  TW_FN explicit Watchdog(int64_t timeout_ns) : timeout_ns_(timeout_ns) {}

  // Follows each step. True once the kernel has an ending().
  template <class Core>
  TW_FN bool ends(Core& core, Step step) {
    if (step != Step::kBlocked) {
      core.busy();
      blocked_since_ = -1;
      ending_ = Ending::kDone;
      return step == Step::kDone;
    }
    // One more step always follows a reason to give up: what the kernel waits for may have come
    // just before its sender left, or while this process was suspended.
    if (ending_ != Ending::kDone) return true;
    const int64_t now = core.now_ns();
    if (blocked_since_ < 0) blocked_since_ = now;
    if (core.stopped()) {
      ending_ = Ending::kStopped;
    } else if (now - blocked_since_ >= timeout_ns_) {
      ending_ = Ending::kTimedOut;
    } else {
      core.idle(now - blocked_since_);
    }
    return false;
  }

  [[nodiscard]] TW_FN Ending ending() const { return ending_; }

 private:
  int64_t timeout_ns_;
  int64_t blocked_since_ = -1;
  Ending ending_ = Ending::kDone;
};

// Steps `kernel` to its end, under a Watchdog.
template <class Core, class Kernel>
TW_FN Ending run(Core& core, Kernel& kernel, int64_t timeout_ns) {
  Watchdog watchdog(timeout_ns);
  while (!watchdog.ends(core, kernel.step(core))) {
  }
  return watchdog.ending();
}

}  // namespace tilewire::kernels
