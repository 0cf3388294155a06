#pragma once

#include <deque>
#include <vector>

namespace tilewire::ucx {

// Objects that keep their addresses, and are reused as they were left, the latest first.
template <class T>
class Pool {
 public:
  T& take() {
    if (spare_.empty()) {
      spare_.reserve(2 * (all_.size() + 1));  // Giving back then never allocates.
      return all_.emplace_back();
    }
    T& object = *spare_.back();
    spare_.pop_back();
    return object;
  }
  void give_back(T& object) noexcept { spare_.push_back(&object); }

  [[nodiscard]] size_t spare() const { return spare_.size(); }
  [[nodiscard]] std::deque<T>& all() { return all_; }

 private:
  std::deque<T> all_;
  std::vector<T*> spare_;
};

}  // namespace tilewire::ucx
