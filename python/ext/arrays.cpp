#include "arrays.hpp"

#include <fmt/ranges.h>

#include <array>

#include "communicator.hpp"
#include "device_array.hpp"
#include "dlpack.hpp"
#include "numpy.hpp"
#include "torch.hpp"

namespace tilewire::python {
namespace {

constexpr const char* kTypes =
    "float16, bfloat16, float32, float64, float8_e4m3fn, int32 and int64";

View host_view(nb::handle array, const char* name, Access access, const Place& place) {
  if (place.gpu != kNoGpu) dlpack::require_device(dlpack::device_from(kNoGpu), place.gpu, name);
  return numpy::view(array, name, access);
}

}  // namespace

Family Family::of(nb::handle array) {
  Family family;
  if (numpy::is_array(array)) return family;
  family.torch_ = torch::is_tensor(array);
  if (!family.torch_ && nb::hasattr(array, "__array_namespace__")) {
    family.library_ = array.attr("__array_namespace__")();
  }
  return family;
}

nb::object Family::wrap(const Communicator& comm, Block block, tw_dtype dtype, Shape shape) const {
  if (torch_) return torch::wrap(std::move(block), dtype, shape, comm.gpu());
  if (!library_ && !comm.on_gpu()) {
    return numpy::wrap(std::move(block), numpy::dtype_from(dtype), shape);
  }
  nb::object plain = comm.on_gpu() ? device_array(comm, std::move(block), dtype, shape)
                                   : dlpack::exporter(std::move(block), dtype, shape, kNoGpu);
  return library_ ? library_.attr("from_dlpack")(plain) : plain;
}

nb::object Family::wrap_rows(const std::shared_ptr<void>& owner, const tw_matrix& matrix) const {
  Block block(owner, matrix.data);
  const std::array shape{matrix.rows, matrix.cols};
  const int64_t row_stride = matrix.row_stride / matrix.col_stride;
  if (torch_) return torch::wrap(std::move(block), matrix.dtype, shape, kNoGpu, row_stride);
  if (library_) {
    return library_.attr("from_dlpack")(
        dlpack::exporter(std::move(block), matrix.dtype, shape, kNoGpu, row_stride));
  }
  const std::array strides{matrix.row_stride, matrix.col_stride};
  return numpy::wrap(std::move(block), numpy::dtype_from(matrix.dtype), shape, strides.data());
}

View view_of(nb::handle array, const char* name, Access access, const Place& place) {
  if (numpy::is_array(array)) return host_view(array, name, access, place);
  if (torch::is_tensor(array)) return torch::view(array, name, access, place);
  if (nb::hasattr(array, "__dlpack__")) return dlpack::view(array, name, access, place);
  if (!PyObject_CheckBuffer(array.ptr())) {
    refuse("{} must be an array (anything with DLPack or the buffer protocol), not {}", name,
           class_of(array));
  }
  nb::object alias = numpy::from_buffer(array);
  View view = host_view(alias, name, access, place);
  view.pin = std::move(alias);
  return view;
}

Matrix::Matrix(nb::handle array, const char* name, const Place& place, Access access) {
  View view = view_of(array, name, access, place);
  if (view.shape.size() != 2) {
    refuse("{} must have 2 dimensions, but its shape is [{}]", name, fmt::join(view.shape, ", "));
  }
  if (view.dtype == tw_dtype{}) {
    refuse("{} has type {}, but tilewire knows only {}", name,
           text_of(nb::getattr(view.pin && numpy::is_array(view.pin) ? view.pin : array, "dtype",
                               nb::str("unknown"))),
           kTypes);
  }
  matrix_ = {view.data,     view.dtype,           view.shape[0],
             view.shape[1], view.stride_bytes(0), view.stride_bytes(1)};
  pin_ = view.pin ? std::move(view.pin) : nb::borrow(array);
}

tw_dtype to_dtype(nb::handle spec) {
  const bool is_torch = torch::is_dtype(spec);
  const nb::object type = is_torch ? nb::borrow(spec) : numpy::dtype_from(spec);
  const tw_dtype dtype = is_torch ? torch::library_dtype(type) : numpy::library_dtype(type);
  if (dtype == tw_dtype{}) refuse("dtype is {}, but tilewire knows only {}", text_of(type), kTypes);
  return dtype;
}

}  // namespace tilewire::python
