// Runs a kernel of the caller's on a communicator's device: see docs/kernels.md. C++17.
#pragma once

#include <new>
#include <type_traits>

#include "tilewire.hpp"
#include "tilewire/host/cores.hpp"
#include "tilewire/host/link.hpp"

namespace tilewire {

// As in tw_kernel.
struct LaunchOptions {
  const char* name = "kernel";
  int cores = 1;
  size_t scratch_bytes = 0;
  size_t shared_bytes = 0;

  [[nodiscard]] tw_kernel describe(const void* args) const {
    auto kernel = sized<tw_kernel>();
    kernel.name = name;
    kernel.cores = cores;
    kernel.scratch_bytes = scratch_bytes;
    kernel.shared_bytes = shared_bytes;
    kernel.args = args;
    return kernel;
  }
};

namespace host {

template <class Action>
auto with_core(const tw_core& context, Action action) {
  if (context.sim != nullptr) {
    SimCore core(context.identity, *context.sim);
    return action(core);
  }
  CpuCore core(context.identity, *context.cpu);
  return action(core);
}

}  // namespace host

// Collective. Makes a `Kernel<Link>(core, link, args, shared)` on each core, and steps it to its
// end.
template <template <class Link> class Kernel, class Args>
void launch(const Comm& comm, const Args& args, const LaunchOptions& options = {}) {
  using State = Kernel<host::Link>;
  static_assert(std::is_trivially_destructible_v<State>, "a kernel is never destroyed");
  static_assert(alignof(State) <= kernels::kLineBytes);

  tw_kernel kernel = options.describe(&args);
  kernel.state_bytes = sizeof(State);
  kernel.start = [](void* state, const tw_core* context, const void* untyped) {
    host::with_core(*context, [&](auto& core) {
      ::new (state) State(core, context->link, *static_cast<const Args*>(untyped), context->shared);
    });
  };
  kernel.step = [](void* state, const tw_core* context) {
    return host::with_core(*context, [&](auto& core) {
      return static_cast<int>(static_cast<State*>(state)->step(core));
    });
  };
  throw_if_failed(tw_launch(comm.handle(), &kernel));
}

}  // namespace tilewire
