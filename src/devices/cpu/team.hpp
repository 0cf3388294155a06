#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <thread>

#include "base/bell.hpp"
#include "tilewire/kernels/core.hpp"

namespace tilewire::cpu {

// Worker threads that help the calling thread. They start on first need, and sleep when idle.
class Team {
 public:
  Team() = default;
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  // Starts workers until the team has `size` threads with the caller. Returns how many it has, up
  // to `size`: the system may refuse more.
  uint32_t muster(uint32_t size);

  // Calls `job(i)` for each i below `size`, 0 on this thread, and returns when all have.
  template <class Job>
  void run(uint32_t size, Job& job) {
    begin(size, [](void* context, uint32_t index) { (*static_cast<Job*>(context))(index); }, &job);
    try {
      job(0);
    } catch (...) {
      end(size);  // The workers are using the caller's stack.
      throw;
    }
    end(size);
  }

 private:
  using Function = void (*)(void*, uint32_t);

  struct alignas(2 * kernels::kLineBytes) Worker {
    std::atomic<bool> has_job{false};
    Bell bell;  // for each change of `has_job`
    std::thread thread;

    void set(bool value);
    void await(bool value);
  };

  void begin(uint32_t size, Function function, void* context);
  void end(uint32_t size);

  std::deque<Worker> workers_;
  Function function_ = nullptr;  // null tells the workers to leave
  void* context_ = nullptr;
};

}  // namespace tilewire::cpu
