// torch tensors, with no build against torch and no import of it: all of this lies idle until the
// program has imported torch itself. Tensors cross by DLPack's C exchange table where torch has
// one, which skips the Python code in Tensor.__dlpack__, and by the ordinary protocol otherwise.
#pragma once

#include "memory.hpp"

namespace tilewire::python::torch {

bool is_tensor(nb::handle object);
bool is_dtype(nb::handle object);

// The rest needs one of the above to have been true.

// Refuses a tensor whose memory is not its value, or whose gradient would be lost.
View view(nb::handle tensor, const char* name, Access access, const Place& place);

// Zero for a type that the library does not compute with.
tw_dtype library_dtype(nb::handle dtype);

// A tensor that owns `block`. See write_strides.
nb::object wrap(Block block, tw_dtype dtype, Shape shape, int gpu, int64_t row_stride = 0);

// An uninitialised matrix from torch's own allocator, with the type and the device of `tensor`.
nb::object empty_like(nb::handle tensor, int64_t rows, int64_t cols);

// Starts torch's CUDA state, as making a tensor on a GPU would.
void start_cuda();

// This thread's current cudaStream_t on `gpu`.
void* current_stream(int gpu);

}  // namespace tilewire::python::torch
