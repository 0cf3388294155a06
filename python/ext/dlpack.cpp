#include "dlpack.hpp"

#include <memory>

namespace tilewire::python::dlpack {
namespace {

tw_dtype library_dtype(nb::dlpack::dtype type) {
  for (int candidate = TW_FLOAT16; candidate <= TW_INT64; ++candidate) {
    const auto dtype = static_cast<tw_dtype>(candidate);
    if (dtype_from(dtype) == type) return dtype;
  }
  return {};
}

nb::object capsule_of(nb::handle array) {
  const nb::object method = array.attr("__dlpack__");
  try {
    const nb::tuple version = nb::make_tuple(nb::dlpack::major_version, nb::dlpack::minor_version);
    return method(nb::arg("max_version") = version, nb::arg("copy") = false);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    return method();  // Before DLPack 1.0 there were no such keywords, and no copies.
  }
}

}  // namespace

nb::dlpack::dtype dtype_from(tw_dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  Code code = Code::Float;
  if (dtype == TW_BFLOAT16) code = Code::Bfloat;
  if (dtype == TW_INT32 || dtype == TW_INT64) code = Code::Int;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(tw_dtype_size(dtype) * 8), 1};
}

View view(const nb::dlpack::dltensor& tensor, const char* name) {
  const int device = tensor.device.device_type;
  if (device != nb::device::cpu::value && device != nb::device::cuda_host::value &&
      device != nb::device::rocm_host::value) {
    refuse("{} is not in the CPU's memory (its DLPack device type is {})", name, device);
  }
  const int64_t bits = int64_t{tensor.dtype.bits} * tensor.dtype.lanes;
  if (bits % 8 != 0) refuse("{} has items of {} bits, which are not whole bytes", name, bits);
  View result{.data = tensor.data,
              .shape = {tensor.shape, static_cast<size_t>(tensor.ndim)},
              .strides = tensor.strides,
              .stride_unit = bits / 8,
              .item_bytes = bits / 8,
              .dtype = library_dtype(tensor.dtype),
              .pin = {}};
  if (tensor.data != nullptr) {
    result.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  } else if (result.bytes() != 0) {
    refuse("{} has a shape but no memory", name);
  }
  return result;
}

View view(nb::handle array, const char* name, Access access) {
  using Imported = nb::ndarray<nb::ro>;
  const nb::object capsule = capsule_of(array);
  auto imported = std::make_unique<Imported>();
  if (access == Access::kWrite) {
    nb::ndarray<> writable;
    if (!nb::try_cast(capsule, writable, false)) refuse("{} is read-only", name);
    *imported = Imported(writable);
  } else if (!nb::try_cast(capsule, *imported, false)) {
    refuse("{}.__dlpack__() returned {}, not a DLPack capsule", name, class_of(capsule));
  }
  // The casts only match the struct: nothing writes to the shape or the strides.
  View result = view({.data = imported->data_handle(),
                      .device = {imported->device_type(), imported->device_id()},
                      .ndim = static_cast<int32_t>(imported->ndim()),
                      .dtype = imported->dtype(),
                      .shape = const_cast<int64_t*>(imported->shape_ptr()),
                      .strides = const_cast<int64_t*>(imported->stride_ptr()),
                      .byte_offset = imported->byte_offset()},
                     name);
  result.pin = nb::capsule(imported.release(),
                           [](void* held) noexcept { delete static_cast<Imported*>(held); });
  return result;
}

nb::object wrap(nb::handle library, Block block, tw_dtype dtype, Shape shape) {
  const std::vector<size_t> extents(shape.begin(), shape.end());
  void* const data = block.data();
  nb::ndarray<nb::array_api, nb::device::cpu> exported(data, extents.size(), extents.data(),
                                                       std::move(block).into_owner(), nullptr,
                                                       dtype_from(dtype));
  return library.attr("from_dlpack")(exported.cast(nb::rv_policy::reference));
}

}  // namespace tilewire::python::dlpack
