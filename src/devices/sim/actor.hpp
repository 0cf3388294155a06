// Whatever moves by itself in a simulation: a core, an engine, a scheduler's worker.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "base/error.hpp"
#include "tilewire/kernels/core.hpp"

namespace tilewire::sim {

inline constexpr int64_t kNever = INT64_MAX;
// In simulated time: long enough for others to take a few hundred steps.
inline constexpr int64_t kMomentNs = 200'000;

class Actor {
 public:
  // kBlocked promises that nothing changes until the World is stirred, or the alarm is due. After
  // kDone there are no more steps. A Failure that is thrown breaks the actor's communicator.
  virtual kernels::Step step() = 0;

  // These describe an actor that is blocked.
  [[nodiscard]] virtual int64_t alarm_ns() const { return kNever; }
  // What it waits for, as the end of a sentence; empty if it only waits for work.
  [[nodiscard]] virtual std::string wait() const { return {}; }
  [[nodiscard]] virtual std::optional<uint32_t> core_index() const { return std::nullopt; }
  // Whether another thread of the program may end that wait, so that it is no deadlock.
  [[nodiscard]] virtual bool watches_host() const { return false; }

 protected:
  ~Actor() = default;
};

// The communicator that an actor works for.
struct Owner {
  std::function<bool()> upset;  // It is broken, or a rank has died or given up.
  std::function<void(const Failure&)> fail;
};

}  // namespace tilewire::sim
