// What ends a wait of a communicator's, other than success.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "comm/communicator.hpp"
#include "devices/cpu/core.hpp"

namespace tilewire {

class Wait final : public Supervisor {
 public:
  // `matters` says which peers' departures doom this wait.
  Wait(Communicator& comm, Health::Matters matters)
      : comm_(comm),
        matters_(std::move(matters)),
        began_ns_(comm.sim() ? comm.sim()->world().now_ns() : 0) {}

  bool stopped(bool leader) override {
    Health& health = comm_.health();
    if (health.broken()) return true;
    if (!leader || !health.peers_left()) return false;
    blame_ = health.blame(matters_);
    return blame_.has_value();
  }

  void woke() override {
    if (interrupted_ || !comm_.heritage().patience.interrupted()) return;
    interrupted_ = true;
    comm_.health().fail(interruption());
  }

  void abandon() override { comm_.abort(); }

  // Steps `kernel` to its end on the calling thread. A stop or an interrupt is thrown; false means
  // that it timed out.
  template <class Kernel>
  bool run(Kernel& kernel, int64_t timeout_ns) {
    kernels::Ending ending{};
    if (sim::Device* sim = comm_.sim()) {
      ending = sim->run({.supervisor = this, .timeout_ns = timeout_ns}, [&](void* /*shared*/) {
        return [&](sim::Core& core) { return kernel.step(core); };
      });
    } else {
      cpu::Launch launch = comm_.device().solo(*this, timeout_ns);
      cpu::Core core(launch, 0, nullptr);
      ending = kernels::run(core, kernel, timeout_ns);
    }
    if (ending == kernels::Ending::kStopped || interrupted_) throw give_up();
    return ending == kernels::Ending::kDone;
  }

  // An interrupt fails the call even if the wait then ended well: the caller has an error pending.
  [[nodiscard]] bool interrupted() const { return interrupted_; }

  // To append to the message of a timeout: on sim, the deadlock that caused it.
  [[nodiscard]] std::string diagnosis() const {
    return comm_.sim() ? comm_.sim()->world().deadlock_since(began_ns_) : "";
  }

  // After stopped(): breaks the communicator, if nothing has yet, and returns why.
  Failure give_up() {
    if (interrupted_) return interruption();
    return blame_ ? comm_.health().fail_for_peer(*blame_) : comm_.health().cause();
  }

 private:
  static Failure interruption() { return {TW_INTERRUPTED, "interrupted"}; }

  Communicator& comm_;
  Health::Matters matters_;
  int64_t began_ns_;
  std::optional<Failure> blame_;
  bool interrupted_ = false;
};

}  // namespace tilewire
