// Collective calls that go on after their caller has returned: one at a time, in the order of their
// starts, on a thread of the communicator's or on whichever thread needs their end first.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "base/bell.hpp"
#include "base/error.hpp"
#include "base/supervisor.hpp"

namespace tilewire {

class Collective;
class Communicator;

// A call's arguments and, once it has ended, its results.
class StartedCall {
 public:
  StartedCall() = default;
  StartedCall(const StartedCall&) = delete;
  StartedCall& operator=(const StartedCall&) = delete;
  virtual ~StartedCall() = default;

  // It has ended once Background::ended_count() has reached this.
  [[nodiscard]] uint64_t number() const { return number_; }

 private:
  friend class Background;

  // What the blocking call would do.
  virtual void run(Collective& call) = 0;

  uint64_t number_ = 0;
  StartedCall* next_ = nullptr;
  std::optional<Failure> failure_;
};

// Any thread may use it.
class Background {
 public:
  explicit Background(Communicator& comm);
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;
  ~Background();

  // A call to start, in recycled memory. The communicator must outlive it.
  template <class Call, class... Args>
  std::shared_ptr<Call> make(Args&&... args) {
    return std::allocate_shared<Call>(std::pmr::polymorphic_allocator<>(&open()),
                                      std::forward<Args>(args)...);
  }

  // `call` must live until finish() has returned or thrown. A GPU's stream is a background already,
  // so there this makes the call.
  void start(StartedCall& call);

  // Fails if finish() would wait for a call that is further up this thread's stack.
  void check_can_finish(const StartedCall& call);
  // Waits for the call's end, and fails as it did.
  void finish(const StartedCall& call);

  // For a blocking call, which follows all that have started.
  void catch_up() {
    // Relaxed: a start that comes before this call in the program is visible anyway.
    const uint64_t started = started_.load(std::memory_order_relaxed);
    if (!has_ended(started) && !runs_here()) await(started);
  }

  // For those who poll instead. The rank's bell rings when it rises.
  [[nodiscard]] const uint64_t* ended_count() const { return &ended_; }
  // They say so, since on sim a call runs only when it is needed.
  void expect(const StartedCall& call);

  // For a broken communicator: returns when no call uses its caller's memory any more.
  void close();

 private:
  class Simulated;

  [[nodiscard]] bool has_ended(uint64_t number) const {
    // Acquire: pairs with the release in end(), and shows the call's results.
    return __atomic_load_n(&ended_, __ATOMIC_ACQUIRE) >= number;
  }
  [[nodiscard]] bool runs_here() const {
    // Relaxed: only this thread ever stores its own id.
    return runner_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }
  // Whether a call waits and none runs. Needs the mutex.
  [[nodiscard]] bool has_next() const;

  std::pmr::memory_resource& open();
  void serve();

  StartedCall* take(uint64_t up_to);
  bool run(StartedCall& call);
  void end();

  void await(uint64_t number);
  bool work_until(uint64_t number, Supervisor& supervisor);
  void rest(uint64_t number, Supervisor& supervisor);
  void drain();

  Communicator& comm_;
  std::atomic<uint64_t> started_{0};
  uint64_t ended_ = 0;
  Bell ended_bell_;  // The rank's own would wake a waiter for every message of the call.

  std::mutex mutex_;  // Taken after the simulation's lock, never before.
  std::condition_variable work_;
  StartedCall* first_ = nullptr;  // of those that no thread has taken
  StartedCall* last_ = nullptr;
  std::atomic<std::thread::id> runner_;
  uint64_t expected_ = 0;
  bool closed_ = false;
  std::thread thread_;

  std::once_flag opened_;
  std::optional<std::pmr::synchronized_pool_resource> memory_;
  std::unique_ptr<Simulated> simulated_;
};

}  // namespace tilewire
