// Whether a communicator is still whole, and whose fault it is if not.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "base/error.hpp"
#include "base/fork.hpp"
#include "base/log.hpp"
#include "base/settings.hpp"
#include "comm/far_peers.hpp"
#include "comm/link.hpp"

namespace tilewire {

// Each rank holds the write end of a pipe, its lifeline, and every peer watches the read end. A
// rank that gives up or leaves sets its state word and then writes a byte; the kernel closes the
// pipe of one that dies. A rank that is merely slow or stopped does neither. A peer on another
// host has a connection instead: see FarPeers.
class Health {
 public:
  // What a peer that is no longer taking part did.
  enum class Exit : uint8_t { kDied, kClosed, kGaveUp };
  using Matters = std::function<bool(int peer, Exit exit)>;

  struct Lifelines {
    Fd own;
    std::vector<Fd> near;                      // the read ends, by rank
    std::vector<std::unique_ptr<Socket>> far;  // by rank
  };

  // `flags`, unless null, has a byte for each rank that is set when it departs, for a device to
  // read.
  Health(const Link& link, Lifelines lifelines, Settings settings, uint8_t* flags);
  Health(const Health&) = delete;
  Health& operator=(const Health&) = delete;
  ~Health();

  // These two are hints for hot paths. Relaxed: the calls that act on them take the mutex.
  [[nodiscard]] bool broken() const { return broken_.load(std::memory_order_relaxed); }
  [[nodiscard]] bool peers_left() const { return peers_left_.load(std::memory_order_relaxed); }

  // Finds the peers that have given up or closed, which the watcher may not have seen yet.
  void look();

  // The failure that the first departure which `matters` amounts to.
  [[nodiscard]] std::optional<Failure> blame(const Matters& matters) const;

  // The same for a departure that a device has seen, perhaps before the watcher.
  [[nodiscard]] Failure blame_departed(int peer);

  // Breaks the communicator, here and on every peer. Returns cause().
  Failure fail(const Failure& cause);
  // The same, for what blame() found.
  Failure fail_for_peer(const Failure& cause);

  // What broke the communicator, as the calls in progress report it. For when broken() holds.
  [[nodiscard]] Failure cause() const;

  // Throws if the communicator is broken, or if a departure that `matters` breaks it now.
  void check(const Matters& matters);

  // Tells the peers that this rank has left, and ends its waits. kDied is for a process that is
  // exiting.
  void leave(Exit exit = Exit::kClosed);

  // Whether every peer has departed.
  [[nodiscard]] bool alone() const;

 private:
  void announce(const Failure& cause, uint64_t state);
  [[nodiscard]] uint64_t state_of(int rank) const;
  void watch();
  void watch(int fd, uint32_t name, int operation) const;
  void look_for_faults();
  void flag(uint32_t rank) const;
  void note_departure(int peer);

  Link link_;
  Fd own_lifeline_;
  std::vector<Fd> lifelines_;
  FarPeers far_;
  Fd events_;
  Settings settings_;
  Log log_;
  uint8_t* flags_;

  mutable std::mutex mutex_;
  std::optional<Failure> failure_;
  std::vector<int> departed_;  // in the order seen
  std::atomic<bool> broken_{false};
  std::atomic<bool> peers_left_{false};
  std::thread watcher_;
};

}  // namespace tilewire
