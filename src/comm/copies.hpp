// A communicator's asynchronous copies: its engine's life, and the host's use of it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "base/copy_engine.hpp"
#include "tilewire/kernels/copy.hpp"

namespace tilewire {

class Communicator;
class Window;

// The end of a batch that the host submitted. It is a value, and outlives close() safely.
//
// To take one over as a condition, poll copy() with a Core of its communicator's, sleep on the
// rank's Bell in between, and retire() it once it is done.
class Event {
 public:
  // Has the record, the value awaited, and the doorbell to assist. Valid until retire().
  [[nodiscard]] const kernels::CopyEvent& copy() const { return copy_; }

  // Null once it is closed.
  [[nodiscard]] std::shared_ptr<Communicator> comm() const { return comm_.lock(); }

  // A `timeout_ns` of 0 means the communicator's. A timeout here breaks nothing. If the
  // communicator breaks, both end all its copies before they throw.
  void wait(int64_t timeout_ns) const;
  [[nodiscard]] bool test() const;

  // Lets go of the engine, and of the windows of copies that have ended. A second call does
  // nothing. Windows that a copy still uses stay with its channel.
  void retire();

 private:
  friend class Copies;

  [[nodiscard]] bool recorded() const;
  [[nodiscard]] std::shared_ptr<Communicator> pending_comm() const;
  [[nodiscard]] bool await(Communicator& comm, int64_t timeout_ns) const;
  void unpin() const;

  kernels::CopyEvent copy_;
  std::weak_ptr<Communicator> comm_;
  std::shared_ptr<CopyEngine> engine_;  // owns the record
  uint32_t lane_ = 0;
  bool has_windows_ = false;
};

// Best effort: with no engine that works, copies are plain ones, and start() says why.
class Copies {
 public:
  using Factory = std::function<std::unique_ptr<CopyEngine>()>;

  struct Status {
    const char* engine = "none";
    std::string reason;   // why there is none
    tw_copy_view view{};  // for kernels
  };

  Copies(Communicator& comm, Factory factory) : comm_(comm), factory_(std::move(factory)) {}

  // For the next start.
  void choose(Factory factory);

  // Starts and tests the engine, unless that has been tried since the last stop().
  Status start();
  // Finishes all copies and releases the engine. If that throws, it can be called again.
  void stop();
  // stop(), and no engine starts after it. It must succeed before this object is destroyed.
  void close();
  // close(), for a destructor. False if the engine would not stop, and so may still be writing.
  bool try_close() noexcept;
  // For a call that fails: its caller can no longer wait for copies, and may free their memory.
  void close_if_broken() noexcept;

  // `owner` is this communicator. `windows` are kept alive until the copies end. Blocks only while
  // the ring is full, and a failure then breaks the communicator.
  Event submit(const std::shared_ptr<Communicator>& owner, std::span<const kernels::Copy> copies,
               std::span<const std::shared_ptr<Window>> windows);

  // Lets go of the windows whose copies have ended.
  void sweep();

 private:
  friend class Event;
  class Lock;
  struct Started;
  struct Submission;

  // A host channel. Each thread keeps to one, so its copies run in order.
  struct alignas(2 * kernels::kLineBytes) Lane {
    struct Pin {
      std::shared_ptr<Window> window;
      const uint64_t* record;
      uint64_t until;
    };

    [[nodiscard]] uint64_t tail() const;
    void pin(const std::shared_ptr<Window>& window);
    void sweep();

    std::mutex mutex;  // Makes its threads one core.
    kernels::CopyChannel channel;
    std::shared_ptr<CopyEngine> engine;
    std::vector<Pin> pins;
    // Of an engine that failed to stop. Plain copies must not overtake what is still in it.
    const kernels::RingView* abandoned = nullptr;
  };

  // These need the Lock.
  void try_engine();
  void fall_back(std::string reason);
  void release();

  Communicator& comm_;
  std::array<Lane, CopyEngine::kHostChannels> lanes_;
  std::atomic<bool> settled_{false};  // start() has nothing left to do.

  // Recursive: the interrupt callback may call in during the self-test.
  std::recursive_mutex mutex_;
  Factory factory_;
  std::shared_ptr<Started> started_;  // An engine that has not been stopped, working or not.
  std::shared_ptr<Started> stopped_;  // A kernel on another thread may still be at its rings.
  Status status_;
  bool tried_ = false;
  bool starting_ = false;
  bool closing_ = false;
};

}  // namespace tilewire
