// Arrays of any library, through the __dlpack__ protocol.
#pragma once

#include <nanobind/ndarray.h>

#include "memory.hpp"

namespace tilewire::python::dlpack {

nb::dlpack::dtype dtype_from(tw_dtype dtype);

// Refuses a tensor that is not in the CPU's memory. The view has no pin.
View view(const nb::dlpack::dltensor& tensor, const char* name);

// Asks `array.__dlpack__` for its memory, never for a copy.
View view(nb::handle array, const char* name, Access access);

// A C-contiguous array that owns `block`, made by `library.from_dlpack`.
nb::object wrap(nb::handle library, Block block, tw_dtype dtype, Shape shape);

}  // namespace tilewire::python::dlpack
