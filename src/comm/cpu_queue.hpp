// A queue pair on a CPU. Whoever rings its doorbell is its engine: writes to this host are made at
// once, and the others are lent to the network.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>

#include "base/error.hpp"
#include "base/network.hpp"
#include "tilewire/host/doorbell.hpp"
#include "tilewire/kernels/link.hpp"
#include "tilewire/kernels/queue_formats.hpp"

namespace tilewire {

// It must outlive what it has lent.
class CpuQueue final : public host::Doorbell {
 public:
  // Enough rows to keep a link busy.
  static constexpr uint32_t kDepth = 256;

  struct Routes {
    kernels::DirectLink link;
    Network* network;  // may be null
    std::function<void(const Failure&)> fail;
  };

  CpuQueue(const Routes& routes, uint64_t position);
  CpuQueue(const CpuQueue&) = delete;
  CpuQueue& operator=(const CpuQueue&) = delete;

  [[nodiscard]] kernels::QueueView view();

 private:
  struct Loan final : Network::Lender {
    // Release: pairs with the acquire in collect, so the network has read the source by then.
    void take_back() noexcept override { out.store(false, std::memory_order_release); }

    std::atomic<bool> out{false};
  };

  void execute(uint32_t tail);
  void check(const kernels::RemoteWrite& write) const;
  bool collect();

  // All but the loans belong to the core that owns the queue pair.
  alignas(2 * kernels::kLineBytes) uint64_t tail_;
  uint64_t record_;
  uint64_t head_;  // the next entry to execute
  const Routes& routes_;
  std::array<kernels::RemoteWrite, kDepth> entries_{};
  std::array<Loan, kDepth> loans_;
};

}  // namespace tilewire
