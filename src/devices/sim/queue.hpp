// One simulated queue pair, and the checks on whoever fills it.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "devices/sim/memory.hpp"
#include "devices/sim/processor.hpp"
#include "devices/sim/wqe.hpp"
#include "tilewire/kernels/queue_formats.hpp"

namespace tilewire::sim {

// All calls need the World's Lock. It is its own doorbell.
class Queue final : public Doorbell {
 public:
  // Aligned blocks of this size arrive whole.
  static constexpr uint32_t kWholeBytes = 512;

  // The seed chooses its depth, and where its counters start.
  Queue(World& world, Memory& memory, uint32_t rank, uint32_t ranks, uint32_t index,
        uint64_t position);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  [[nodiscard]] const kernels::QueueView& view() const { return view_; }

  // A core rings the doorbell. A fault is thrown as a Processor's is.
  void accept(Processor& ringer, uint32_t head, Place place) override;

  // When it can next advance; kNever if it has nothing to do.
  [[nodiscard]] int64_t due_ns() const;
  // Lands a piece of some write that is due, or its word, or completes the oldest.
  void advance();

  // Leaves nothing of a launch under way. Returns why that launch had no right to end, if so.
  std::optional<std::string> end(const Cluster& launch);

 private:
  struct alignas(kernels::kLineBytes) Line {
    std::array<uint64_t, 8> words{};
  };

  struct Accepted {
    Work work;
    uint32_t last;  // the counter of its last block
    Place place;    // of its doorbell
    int64_t due_ns;
    size_t digest;  // of its source, at the doorbell
    bool refused;   // by its peer
    // What has yet to land:
    uint64_t begin;
    uint64_t end;
    bool owes_word;
  };

  // The completion ring's doorbell.
  struct Receipt final : Doorbell {
    explicit Receipt(Queue& owner) : queue(owner) {}
    void accept(Processor& ringer, uint32_t tail, Place place) override;

    Queue& queue;
  };

  [[nodiscard]] uint32_t depth() const { return view_.ring.depth; }
  [[nodiscard]] Bytes arena(uint32_t rank) const;
  [[nodiscard]] bool is_outside(const Work& work) const;
  [[nodiscard]] std::string describe(const Accepted& write) const;
  [[nodiscard]] bool can_move(size_t index) const;
  void admit(const Processor& ringer, uint32_t blocks_left, Place place);
  void check(const Processor& ringer, const Work& work) const;
  void land_piece(Accepted& write);
  static void land_word(Accepted& write);
  void complete();

  Line tail_;
  Line record_;
  Line completion_tail_;
  World& world_;
  Memory& memory_;
  uint32_t rank_;  // in its communicator
  uint32_t index_;
  uint64_t debtor_;
  std::vector<Line> entries_;
  std::vector<Line> completions_;
  std::vector<kernels::RemoteEnd> peers_;
  Receipt receipt_{*this};
  kernels::QueueView view_{};

  // The engine's counters.
  uint32_t head_ = 0;
  uint32_t freed_ = 0;  // The blocks before this have had their completions read.
  uint32_t completion_head_ = 0;

  // All whose completions have not been read. The first `completed_` have one.
  std::deque<Accepted> accepted_;
  size_t completed_ = 0;
  Cluster* launch_ = nullptr;  // that rang last
};

}  // namespace tilewire::sim
