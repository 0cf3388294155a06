// Arrays of any library, through the __dlpack__ protocol.
#pragma once

#include <nanobind/ndarray.h>

#include <optional>

#include "memory.hpp"

namespace tilewire::python::dlpack {

nb::dlpack::dtype dtype_from(tw_dtype dtype);

// Refuses an array on `device`, unless that is the memory of `gpu`.
void require_device(nb::dlpack::device device, int gpu, const char* name);

// The CPU for kNoGpu.
nb::dlpack::device device_from(int gpu);

// The cudaStream_t that the `stream` of __dlpack__ names; nothing if it asks for no ordering.
std::optional<void*> stream_from(nb::handle number);

// Refuses a tensor that is not in the memory of `gpu`. The view has no pin.
View view(const nb::dlpack::dltensor& tensor, const char* name, int gpu);

// Asks `array.__dlpack__` for its memory, never for a copy. On a GPU, the array's library makes the
// place's stream wait for what it has enqueued.
View view(nb::handle array, const char* name, Access access, const Place& place);

// An array that owns `block`, for a from_dlpack. It orders no streams. See write_strides.
nb::object exporter(Block block, tw_dtype dtype, Shape shape, int gpu, int64_t row_stride = 0);

}  // namespace tilewire::python::dlpack
