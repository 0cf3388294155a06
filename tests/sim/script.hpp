// A kernel that a test writes as a generic lambda.
#pragma once

#include "tilewire/kernels/window.hpp"
#include "tilewire/launch.hpp"

namespace tilewire::test {

using kernels::Step;
using KernelWindow = kernels::Window<host::Link>;

template <class Body>
struct Script {
  tw_window_view window;
  Body body;

  template <class Link>
  class Kernel {
   public:
    template <class Core>
    Kernel(Core& /*core*/, const Link& link, const Script& script, void* /*shared*/)
        : body_(script.body), window_(link, script.window) {}

    template <class Core>
    Step step(Core& core) {
      return body_(core, window_);
    }

   private:
    Body body_;
    KernelWindow window_;
  };
};

// Each core steps its own copy of `body(core, window)`.
template <class Body>
void run_script(const Comm& comm, const Window& window, Body body,
                const LaunchOptions& options = {}) {
  launch<Script<Body>::template Kernel>(comm, Script<Body>{window.view(), body}, options);
}

}  // namespace tilewire::test
