// NumPy arrays through NumPy's C API, which is several times faster than DLPack and, unlike it,
// carries ml_dtypes' bfloat16.
#pragma once

#include "memory.hpp"

namespace tilewire::python::numpy {

// Imports NumPy and ml_dtypes. Comes before everything else here.
void load();

bool is_array(nb::handle object);

View view(nb::handle array, const char* name, Access access);

// An array over an object's buffer protocol.
nb::object from_buffer(nb::handle object);

// numpy.dtype(spec), for types of plain bytes in native order.
nb::object dtype_from(nb::handle spec);
nb::handle dtype_from(tw_dtype dtype);
nb::handle byte_dtype();

// Zero for a type that the library does not compute with.
tw_dtype library_dtype(nb::handle dtype);
int64_t item_bytes(nb::handle dtype);

// An array that owns `block`: C-contiguous, unless `strides` are given, in bytes.
nb::object wrap(Block block, nb::handle dtype, Shape shape, const int64_t* strides = nullptr);

// An array of opaque items over the memory of `view`, which it does not own.
nb::object alias(const View& view);

}  // namespace tilewire::python::numpy
