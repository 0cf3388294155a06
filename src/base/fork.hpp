// What keeps fork() safe: a child inherits no held lock and no open descriptor of the library's.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string_view>
#include <utility>

namespace tilewire {

// Guards process-wide tables. fork() takes it, so a child finds them whole and the lock free.
std::mutex& process_mutex();

// Rises in each forked child. Read it under process_mutex().
uint32_t fork_depth();

// Owns a descriptor, which a forked child closes at once: otherwise the child would keep its
// parent's connections open, and the parent's death would go unseen.
class Fd {
 public:
  Fd() = default;
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  Fd(const Fd&) = delete;
  Fd& operator=(const Fd&) = delete;
  ~Fd();

  // Runs `create`, which must not block, so that no fork can come between it and the bookkeeping.
  // It stores some new descriptors. The Fd for any other is empty, and errno is left intact.
  static constexpr size_t kMostAtOnce = 3;
  using Raw = std::array<int, kMostAtOnce>;
  static std::array<Fd, kMostAtOnce> adopt(const std::function<void(Raw&)>& create);
  // The same for one, but fails with "cannot <action>".
  static Fd open(std::string_view action, const std::function<int()>& create);
  // The read end and the write end.
  static std::array<Fd, 2> pipe();

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

}  // namespace tilewire
