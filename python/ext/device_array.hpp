// tilewire.DeviceArray: a result on a GPU, for any library's from_dlpack.
#pragma once

#include "communicator.hpp"

namespace tilewire::python {

// A C-contiguous array that owns `block`, which is on the GPU of `comm`.
nb::object device_array(const Communicator& comm, Block block, tw_dtype dtype, Shape shape);

void bind_device_array(nb::module_& module);

}  // namespace tilewire::python
