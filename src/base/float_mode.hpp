#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace tilewire {

// IEEE arithmetic for a scope, even if the caller flushes subnormals or rounds another way.
// <cfenv> would do the same at ten times the cost.
class IeeeMode {
 public:
  IeeeMode() : callers_(read()) {
    if ((callers_ & kDeviations) != 0) write(callers_ & ~kDeviations);
  }
  IeeeMode(const IeeeMode&) = delete;
  IeeeMode& operator=(const IeeeMode&) = delete;
  ~IeeeMode() {
    if ((callers_ & kDeviations) != 0) write(callers_);
  }

 private:
#ifdef __x86_64__
  // MXCSR: flush to zero, rounding, denormals are zero.
  static constexpr uint64_t kDeviations = 0x8000 | 0x6000 | 0x40;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  // FPCR: alternative half precision, flush to zero, rounding, flush half precision.
  static constexpr uint64_t kDeviations = (1U << 26) | (1U << 24) | (3U << 22) | (1U << 19);
  static uint64_t read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "tilewire's CPU device needs x86-64 or AArch64"
#endif

  uint64_t callers_;
};

}  // namespace tilewire
