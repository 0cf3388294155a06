// A device's copy engine, as the host starts and stops it. Copies go through its rings alone.
#pragma once

#include <cstdint>

#include "tilewire/types.h"

namespace tilewire {

class CopyEngine {
 public:
  // The last channels are the host's, so that its threads and kernels never meet in one.
  static constexpr uint32_t kKernelChannels = 48;
  static constexpr uint32_t kHostChannels = 8;
  static constexpr uint32_t kChannels = kKernelChannels + kHostChannels;

  CopyEngine() = default;
  CopyEngine(const CopyEngine&) = delete;
  CopyEngine& operator=(const CopyEngine&) = delete;
  virtual ~CopyEngine() = default;

  // A static string.
  [[nodiscard]] virtual const char* name() const = 0;

  // Called once. Returns kChannels channels, with tails and records at `position`. If it throws,
  // what it had acquired is left for stop().
  virtual tw_copy_view start(uint64_t position) = 0;

  // Finishes the copies submitted, and releases what start() acquired. If it throws, it keeps what
  // it could not release, and the next call goes on from there. Events may look at their records
  // until the engine is destroyed, which happens only after a stop() has returned.
  virtual void stop() = 0;
};

}  // namespace tilewire
