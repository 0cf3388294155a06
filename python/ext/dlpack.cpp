#include "dlpack.hpp"

#include <bit>
#include <memory>

#include "scalars.hpp"

namespace tilewire::python::dlpack {
namespace {

// The protocol's numbers for streams. Any other is a cudaStream_t.
constexpr intptr_t kUnordered = -1;
constexpr intptr_t kDefaultStream = 1;

tw_dtype library_dtype(nb::dlpack::dtype type) {
  for (int candidate = TW_FLOAT16; candidate <= kLastDtype; ++candidate) {
    const auto dtype = static_cast<tw_dtype>(candidate);
    if (dtype_from(dtype) == type) return dtype;
  }
  return {};
}

bool is_host(nb::dlpack::device device) {
  const int type = device.device_type;
  return type == nb::device::cpu::value || type == nb::device::cuda_host::value ||
         type == nb::device::rocm_host::value;
}

// `keywords` are those that every version of the protocol knows.
template <class... Keywords>
nb::object ask_for_capsule(nb::handle array, const Keywords&... keywords) {
  const nb::object method = array.attr("__dlpack__");
  try {
    const nb::tuple version = nb::make_tuple(nb::dlpack::major_version, nb::dlpack::minor_version);
    return method(Keywords(keywords)..., nb::arg("max_version") = version, nb::arg("copy") = false);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    return method(Keywords(keywords)...);  // Before DLPack 1.0 there were no copies.
  }
}

nb::object capsule_of(nb::handle array, const char* name, const Place& place) {
  if (place.gpu == kNoGpu) return ask_for_capsule(array);
  // Asked first, since an array on another device would only complain about the stream.
  const nb::object device = array.attr("__dlpack_device__")();
  require_device({to_integer<int32_t>(device[0], "a DLPack device type"),
                  to_integer<int32_t>(device[1], "a DLPack device index")},
                 place.gpu, name);
  const intptr_t stream =
      place.stream == nullptr ? kDefaultStream : reinterpret_cast<intptr_t>(place.stream);
  return ask_for_capsule(array, nb::arg("stream") = stream);
}

}  // namespace

nb::dlpack::dtype dtype_from(tw_dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  Code code = Code::Float;
  if (dtype == TW_BFLOAT16) code = Code::Bfloat;
  if (dtype == TW_FLOAT8_E4M3) code = Code::Float8_E4M3FN;
  if (dtype == TW_INT32 || dtype == TW_INT64) code = Code::Int;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(tw_dtype_size(dtype) * 8), 1};
}

void require_device(nb::dlpack::device device, int gpu, const char* name) {
  const bool is_cuda = device.device_type == nb::device::cuda::value;
  if (gpu == kNoGpu) {
    if (is_host(device)) return;
    if (is_cuda) {
      refuse("{0} is not in the CPU's memory but on cuda:{1}, which takes init(device='cuda:{1}')",
             name, device.device_id);
    }
    refuse("{} is not in the CPU's memory (its DLPack device type is {})", name,
           device.device_type);
  }
  if (is_cuda && device.device_id == gpu) return;
  std::string where = fmt::format("on a device of DLPack type {}", device.device_type);
  if (is_host(device)) where = "in the CPU's memory";
  if (is_cuda) where = fmt::format("on cuda:{}", device.device_id);
  refuse("{} is {}, but the communicator is on cuda:{}; move it there", name, where, gpu);
}

nb::dlpack::device device_from(int gpu) {
  if (gpu == kNoGpu) return {nb::device::cpu::value, 0};
  return {nb::device::cuda::value, gpu};
}

std::optional<void*> stream_from(nb::handle number) {
  const intptr_t stream = number.is_none() ? kDefaultStream
                                           : integer_in(number, "stream", kUnordered,
                                                        std::numeric_limits<intptr_t>::max());
  if (stream == kUnordered) return std::nullopt;
  return stream == kDefaultStream ? nullptr : std::bit_cast<void*>(stream);
}

View view(const nb::dlpack::dltensor& tensor, const char* name, int gpu) {
  require_device(tensor.device, gpu, name);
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

View view(nb::handle array, const char* name, Access access, const Place& place) {
  using Imported = nb::ndarray<nb::ro>;
  const nb::object capsule = capsule_of(array, name, place);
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
                     name, place.gpu);
  result.pin = nb::capsule(imported.release(),
                           [](void* held) noexcept { delete static_cast<Imported*>(held); });
  return result;
}

nb::object exporter(Block block, tw_dtype dtype, Shape shape, int gpu, int64_t row_stride) {
  std::vector<int64_t> strides(shape.size());
  write_strides(shape, row_stride, strides.data());
  const std::vector<size_t> extents(shape.begin(), shape.end());
  void* const data = block.data();
  const nb::dlpack::device device = device_from(gpu);
  nb::ndarray<nb::array_api> exported(data, extents.size(), extents.data(),
                                      std::move(block).into_owner(), strides.data(),
                                      dtype_from(dtype), device.device_type, device.device_id);
  return exported.cast(nb::rv_policy::reference);
}

}  // namespace tilewire::python::dlpack
