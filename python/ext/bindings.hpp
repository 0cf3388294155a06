// The parts of the module that need only to be registered.
#pragma once

#include "communicator.hpp"

namespace tilewire::python {

void bind_init(nb::module_& module);
void bind_window(nb::module_& module, nb::class_<Communicator>& communicator);
void bind_copies(nb::module_& module, nb::class_<Communicator>& communicator);
void bind_pending(nb::module_& module);
void bind_expert_parallel(nb::module_& module);
void bind_scheduler(nb::module_& module);

}  // namespace tilewire::python
