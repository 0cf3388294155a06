// A rank's GPU: its memory, its stream, and what its kernels have told the host.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "base/log.hpp"
#include "comm/captures.hpp"
#include "devices/cuda/card.hpp"
#include "tilewire/cuda/frame.hpp"
#include "transports/shm/arena.hpp"

namespace tilewire {

class Collective;

class Gpu {
 public:
  struct Parts {
    std::shared_ptr<cuda::Card> card;  // with its arena made
    std::vector<cuda::Card::Peer> peers;
    uint32_t rank;
    size_t arena_bytes;
    uint32_t sms;
    std::vector<int> siblings;
    uint64_t counter_start;
    Log log;
  };

  // Fails the call that a kernel found the ranks to disagree on, by explain or confess.
  using Explainer = std::function<void(Collective& call, const cuda::Record& record)>;

  explicit Gpu(Parts parts);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  [[nodiscard]] int index() const { return card_->facts().index; }
  [[nodiscard]] uint32_t sms() const { return sms_; }
  [[nodiscard]] const kernels::DirectLink& link() const { return link_; }
  [[nodiscard]] const std::shared_ptr<shm::Arena>& arena() const { return arena_; }
  // The other ranks that are in this process and on this GPU.
  [[nodiscard]] std::span<const int> siblings() const { return siblings_; }

  [[nodiscard]] cuda::Record& record() const { return *record_; }
  // Pinned: room for one body of a notice, and after it for every rank's.
  [[nodiscard]] char* bodies() const { return reinterpret_cast<char*>(record_ + 1); }
  [[nodiscard]] cuda::Halt halt() const;

  // These are thread-safe.

  // Only the thread that made the latest collective call may clear a halt, so that it learns of
  // it. Relaxed: a thread finds its own id only by having stored it.
  void note_caller() { caller_.store(std::this_thread::get_id(), std::memory_order_relaxed); }
  [[nodiscard]] bool is_caller() const {
    return caller_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }
  // For any other use: fails if a kernel has halted, and leaves it so.
  void report_halt() const;

  void set_stream(void* stream);
  [[nodiscard]] bool capturing();
  // `bytes` of the arena, for work on the stream.
  shm::Block allocate(size_t bytes);
  // A block that work on the stream reads.
  void use(const shm::Block& block);
  shm::Block upload(std::span<const std::byte> bytes);
  // Fails unless kernels can use the addresses from `begin` to `end`.
  void check_holds(const char* name, uintptr_t begin, uintptr_t end);
  [[nodiscard]] void* function(cuda::Entry entry) const { return card_->function(entry); }
  void launch(void* function, uint32_t blocks, size_t near_scratch, void** parameters);
  // These four mark their end, unless they are captured.
  void restride(const tw_matrix& target, const tw_matrix& source);
  void copy(void* target, const void* source, size_t bytes);
  void clear(void* target, size_t bytes);
  void signal(tw_window_view window, uint32_t peer, uint32_t signal);
  // Reads now, whatever the stream holds.
  void download(void* target, const void* source, size_t bytes) {
    card_->download(target, source, bytes);
  }
  void mark();
  [[nodiscard]] bool reached_mark() { return card_->reached_mark(); }
  // Whether a graph may be replaying, which the library never sees launched.
  [[nodiscard]] bool has_graphs();
  void finish_all_streams() { card_->synchronize(); }

  // Waits for the GPU, and lets go of the peers.
  void retire() noexcept;

  void remember(uint64_t label, const Explainer& explainer);
  [[nodiscard]] Explainer explainer(uint64_t label);

 private:
  template <class Work>
  void enqueue(Work work);

  std::shared_ptr<cuda::Card> card_;
  kernels::DirectLink link_;
  std::shared_ptr<shm::Arena> arena_;
  cuda::Record* record_;
  uint32_t sms_;
  std::vector<int> siblings_;
  bool retired_ = false;
  std::atomic<std::thread::id> caller_;

  std::mutex mutex_;  // for the card's stream, and the rest
  Captures captures_;
  std::map<uint64_t, Explainer> explainers_;
};

}  // namespace tilewire
