#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>

namespace tilewire::harness {

// Random numbers named by a few keys, so that any rank can replay what another one drew. Starting a
// stream costs a few cycles, which is why this is no Mersenne Twister.
class Random {
 public:
  Random(std::initializer_list<uint64_t> keys) {
    for (const uint64_t key : keys) engine_.seed(next() + key);
  }

  uint64_t below(uint64_t limit) { return next() % limit; }
  // In (0, 1].
  float unit() { return static_cast<float>(below(1 << 24) + 1) * 0x1p-24F; }

 private:
  // The engine's low bits are weak, and its step is linear in the seed. Folding cures both.
  uint64_t next() {
    const uint64_t state = engine_();
    const uint64_t mixed = (state ^ (state >> 32)) * kMultiplier;
    return mixed ^ (mixed >> 32);
  }

  static constexpr uint64_t kMultiplier = 6364136223846793005;  // Knuth's, for modulus 2^64.
  // NOLINTNEXTLINE(bugprone-random-generator-seed): being predictable is the point
  std::linear_congruential_engine<uint64_t, kMultiplier, 1, 0> engine_{0};
};

}  // namespace tilewire::harness
