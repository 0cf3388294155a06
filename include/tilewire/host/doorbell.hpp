// How a Core on a CPU (see tilewire/kernels/core.hpp) reaches the CPU's engines.
#pragma once

#include "tilewire/kernels/copy_formats.hpp"
#include "tilewire/kernels/core.hpp"
#include "tilewire/kernels/queue_formats.hpp"

namespace tilewire::host {

// What a ring's doorbell points to. The engine is in the library, and this is its way in.
struct Doorbell {
  void (*ring)(Doorbell& self, uint32_t value);
  bool (*assist)(Doorbell& self);
};

struct DoorbellOps {
  using CopyFormat = kernels::CpuFormat;
  using QueueFormat = kernels::CpuQueueFormat;

  static void doorbell(void* doorbell, uint32_t value, kernels::Place /*place*/ = {}) {
    Doorbell& self = *static_cast<Doorbell*>(doorbell);
    self.ring(self, value);
  }
  static bool assist(void* doorbell) {
    Doorbell& self = *static_cast<Doorbell*>(doorbell);
    return self.assist(self);
  }
};

}  // namespace tilewire::host
