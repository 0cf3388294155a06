#include "bindings.hpp"
#include "device_array.hpp"
#include "numpy.hpp"

NB_MODULE(_core, module) {
  namespace python = tilewire::python;

  // Objects that a daemon thread holds at exit are no leak that a user could mend.
  nanobind::set_leak_warnings(false);
  python::numpy::load();
  python::bind_errors();

  auto communicator = python::bind_communicator(module);
  python::bind_device_array(module);
  python::bind_copies(module, communicator);
  python::bind_window(module, communicator);
  python::bind_pending(module);
  python::bind_expert_parallel(module);
  python::bind_scheduler(module);
  python::bind_init(module);
  for (const char* name : {"Communicator", "Window", "Region", "Event", "ExpertParallel",
                           "Dispatched", "Plan", "Pending", "DeviceArray", "Scheduler", "Task"}) {
    module.attr(name).attr("__module__") = "tilewire";
  }
  module.attr("__version__") = tw_version();
}
