// Symmetric memory: a block of one size on every rank, with counters for signals in front of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/collective.hpp"
#include "comm/communicator.hpp"
#include "tilewire/kernels/window.hpp"
#include "transports/shm/arena.hpp"

namespace tilewire {

class Window {
 public:
  static constexpr int kAnyPeer = -1;

  // Collective.
  Window(const std::shared_ptr<Communicator>& comm, Collective& call, size_t bytes, int signals);
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window();

  [[nodiscard]] const shm::Block& block() const { return block_; }
  [[nodiscard]] char* data() const { return block_.data() + layout_.data(); }
  [[nodiscard]] tw_window_view view() const {
    const uint64_t* offsets = table_ ? kernels::at<uint64_t>(table_.data(), 0) : offsets_.data();
    return {offsets, start_, layout_.signals};
  }

  // Where `bytes` at `offset` of `peer`'s part lie, for a copy of `user`'s. Fails as put does. If
  // the peer is on another host, the address only serves to compare.
  [[nodiscard]] char* address(const Communicator& user, int peer, size_t offset,
                              size_t bytes) const;

  void put(int peer, size_t offset, const void* source, size_t bytes);
  void get(int peer, size_t offset, void* target, size_t bytes);
  void signal(int peer, int signal);
  void put_signal(int peer, size_t offset, const void* source, size_t bytes, int signal);
  uint64_t wait(int peer, int signal, uint64_t count, int64_t timeout_ns);
  // For a task of `user`'s that waits for `signal` from `peer` by itself. Checks all three.
  [[nodiscard]] kernels::Window<Link> for_signal(const Communicator& user, int peer,
                                                 int signal) const;

 private:
  // The last counter is not the caller's: it says that its writer has destroyed the window.
  [[nodiscard]] uint32_t farewell() const { return layout_.signals - 1; }

  [[nodiscard]] std::shared_ptr<Communicator> open_comm() const;
  [[nodiscard]] std::shared_ptr<Communicator> reach(int peer) const;
  void check_peer(int peer) const;
  void check_signal(int signal) const;
  [[nodiscard]] size_t place(int peer, size_t offset, size_t bytes) const;
  [[nodiscard]] char* locate(Communicator& comm, int peer, size_t offset, size_t bytes) const;
  void clear(Communicator& comm);
  void raise(Communicator& comm, uint32_t peer, uint32_t signal);

  std::weak_ptr<Communicator> comm_;  // Weak, so that closing frees it whatever windows remain.
  size_t bytes_;
  uint64_t start_;
  kernels::WindowLayout layout_{};
  shm::Block block_;
  std::vector<uint64_t> offsets_;  // of each rank's block
  shm::Block table_;               // the same, in a GPU's memory
  std::shared_ptr<std::vector<sim::Bytes>> simulated_parts_;
  std::mutex sent_mutex_;  // Makes this rank's threads one writer.
};

}  // namespace tilewire
