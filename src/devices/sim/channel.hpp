// One ring of the simulated copy engine, and the checks on whoever fills it.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "devices/sim/device.hpp"
#include "devices/sim/sqe.hpp"
#include "devices/sim/transfer.hpp"
#include "tilewire/kernels/copy_formats.hpp"

namespace tilewire::sim {

// All calls need the World's Lock. It is its own doorbell.
class Channel final : public Doorbell {
 public:
  // The seed chooses its depth, and where its slots and task ids start.
  Channel(Device& device, uint32_t index, uint64_t position);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  [[nodiscard]] const kernels::ChannelView& view() const { return view_; }
  [[nodiscard]] bool busy() const { return !accepted_.empty(); }

  // A core rings the doorbell. A fault is thrown as a Processor's is.
  void accept(Processor& ringer, uint32_t tail, Place place) override;
  // Fetches the oldest entry, or lands a piece of it.
  void advance();
  // Executes all entries, up to any that is spoilt, and takes no more.
  void finish();

 private:
  struct alignas(kernels::kLineBytes) Line {
    std::array<uint64_t, 8> words{};
  };

  struct Accepted {
    Decoded copy;
    Place place;  // of its doorbell
  };

  [[nodiscard]] uint32_t slot_of(uint64_t position) const;
  [[nodiscard]] Decoded fetch(uint64_t position) const;
  [[nodiscard]] Decoded fetch_head() const;
  [[nodiscard]] bool is_completion(const Decoded& copy) const;
  void check(const Processor& core, uint64_t position, Place place);
  void publish_debts();

  Line tail_;
  Line record_;
  Device* device_;  // null once it has finished
  uint32_t index_;
  uint64_t debtor_;
  std::vector<Line> entries_;
  std::vector<Line> payloads_;
  kernels::ChannelView view_{};
  uint64_t head_;
  std::deque<Accepted> accepted_;     // from the head on
  std::optional<Transfer> transfer_;  // of the entry at the head, once fetched
};

}  // namespace tilewire::sim
