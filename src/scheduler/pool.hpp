#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <vector>

namespace tilewire::scheduler {

// Objects that never move and are reused through their `next`, so the steady state does not
// allocate.
template <class T>
class Pool {
 public:
  [[nodiscard]] size_t size() const { return chunks_.size() * kChunk; }
  [[nodiscard]] T& operator[](size_t index) const {
    return (*chunks_[index / kChunk])[index % kChunk];
  }

  T& take() {
    if (vacant_ == nullptr) grow();
    T& object = *vacant_;
    vacant_ = object.next;
    // A large graph outgrows the cache, and the next lock would wait for each store that misses.
    if (vacant_ != nullptr) {
      __builtin_prefetch(vacant_, 1);
      __builtin_prefetch(reinterpret_cast<char*>(vacant_ + 1) - 1, 1);
    }
    return object;
  }

  // Takes back a run of objects that `next` leads through.
  void give(T& first, T& last) {
    last.next = vacant_;
    vacant_ = &first;
  }

 private:
  static constexpr size_t kChunk = 256;

  [[gnu::noinline]] void grow() {
    auto& chunk = *chunks_.emplace_back(std::make_unique<std::array<T, kChunk>>());
    for (size_t i = kChunk; i-- > 0;) {
      if constexpr (requires { chunk[i].slot; }) chunk[i].slot = size() - kChunk + i;
      give(chunk[i], chunk[i]);
    }
  }

  std::vector<std::unique_ptr<std::array<T, kChunk>>> chunks_;
  T* vacant_ = nullptr;
};

}  // namespace tilewire::scheduler
