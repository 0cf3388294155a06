#include <array>
#include <csignal>

#include "base/module.hpp"
#include "transports/ucx/library.hpp"

namespace tilewire::ucx {
namespace {

// When it is loaded, UCX takes SIGHUP and the signals of faults, and sets a stack for them.
class KeptHandlers {
 public:
  KeptHandlers() {
    for (int signal = 1; signal < NSIG; ++signal) sigaction(signal, nullptr, &actions_[signal]);
    sigaltstack(nullptr, &stack_);
  }
  KeptHandlers(const KeptHandlers&) = delete;
  KeptHandlers& operator=(const KeptHandlers&) = delete;
  ~KeptHandlers() {
    for (int signal = 1; signal < NSIG; ++signal) {
      struct sigaction now{};
      if (sigaction(signal, nullptr, &now) == 0 && now.sa_handler != actions_[signal].sa_handler) {
        sigaction(signal, &actions_[signal], nullptr);
      }
    }
    sigaltstack(&stack_, nullptr);
  }

 private:
  std::array<struct sigaction, NSIG> actions_{};
  stack_t stack_{};
};

}  // namespace

Library& Library::get() {
  // One that throws is tried again.
  static auto* const library = [] {
    constexpr Module kModule{"libtilewire-ucx.so", kSymbol, kVersion, "UCX",
                             "UCX, which connects hosts (Debian's package is libucx0)"};
    const KeptHandlers kept;
    return static_cast<Library*>(kModule.load());
  }();
  return *library;
}

}  // namespace tilewire::ucx
