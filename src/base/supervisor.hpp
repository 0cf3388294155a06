#pragma once

namespace tilewire {

// Decides when a waiting core gives up.
class Supervisor {
 public:
  // Asked at every poll, by every core.
  virtual bool stopped(bool leader) = 0;
  // Called on the leader after a sleep that no ring ended, and every 50 ms.
  virtual void woke() = 0;
  // Makes stopped() hold, because the leader is unwinding.
  virtual void abandon() = 0;

 protected:
  ~Supervisor() = default;
};

}  // namespace tilewire
