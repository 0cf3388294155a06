#include "torch.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "dlpack.hpp"

namespace tilewire::python::torch {
namespace {

// The two structs below follow the ABI of DLPack 1.3, which nanobind does not declare in full.
struct ManagedTensor {
  uint32_t major_version = nb::dlpack::major_version;
  uint32_t minor_version = nb::dlpack::minor_version;
  void* context = nullptr;
  void (*deleter)(ManagedTensor*) = nullptr;
  uint64_t flags = 0;
  nb::dlpack::dltensor tensor;
};

// The functions return 0, or -1 with a Python error set.
struct ExchangeTable {
  uint32_t major_version;
  uint32_t minor_version;
  const ExchangeTable* older;
  void* allocate;
  void* export_managed;
  int (*import_managed)(ManagedTensor* owned, void** object);
  int (*export_borrowed)(void* object, nb::dlpack::dltensor* tensor);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** stream);
};

// Looked up once and never released.
struct Torch {
  nb::handle module;
  nb::handle tensor_type;
  nb::handle dtype_type;
  nb::handle requires_grad;   // Tensor's descriptor.
  nb::handle is_neg;          // Tensor's method.
  nb::handle storage_offset;  // Likewise.
  nb::handle new_empty;       // Likewise.
  nb::handle is_grad_enabled;
  nb::handle increment_version;
  std::array<nb::handle, kLastDtype + 1> dtypes;  // By tw_dtype.
  const ExchangeTable* exchange = nullptr;
};

Torch loaded;

const ExchangeTable* exchange_table_of(nb::handle type) {
  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), kCapsuleName)) return nullptr;
  const auto* table =
      static_cast<ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  while (table != nullptr && table->major_version != nb::dlpack::major_version) {
    table = table->older;
  }
  return table != nullptr && table->export_borrowed != nullptr ? table : nullptr;
}

bool find_torch() {
  if (loaded.module) return true;
  const nb::object module = nb::steal(PyImport_GetModule(nb::str("torch").ptr()));
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  if (!module || !nb::hasattr(module, "autograd")) return false;

  const auto keep = [](nb::object object) { return object.release(); };
  Torch found;
  found.module = keep(module);
  found.tensor_type = keep(module.attr("Tensor"));
  found.dtype_type = keep(module.attr("dtype"));
  found.requires_grad = keep(found.tensor_type.attr("requires_grad"));
  found.is_neg = keep(found.tensor_type.attr("is_neg"));
  found.storage_offset = keep(found.tensor_type.attr("storage_offset"));
  found.new_empty = keep(found.tensor_type.attr("new_empty"));
  found.is_grad_enabled = keep(module.attr("is_grad_enabled"));
  found.increment_version = keep(module.attr("autograd").attr("graph").attr("increment_version"));
  for (int dtype = TW_FLOAT16; dtype <= kLastDtype; ++dtype) {
    found.dtypes[dtype] = keep(module.attr(tw_dtype_name(static_cast<tw_dtype>(dtype))));
  }
  found.exchange = exchange_table_of(found.tensor_type);
  loaded = found;
  return true;
}

bool is_a(nb::handle object, nb::handle type) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

// Straight through the descriptor, which saves looking it up for every argument.
bool requires_grad(nb::handle tensor) {
  PyObject* const descriptor = loaded.requires_grad.ptr();
  const nb::object value =
      nb::steal(Py_TYPE(descriptor)->tp_descr_get(descriptor, tensor.ptr(), nullptr));
  if (!value) throw nb::python_error();
  return value.is(Py_True);
}

View exported_view(nb::handle tensor, bool tracked, const char* name, Access access,
                   const Place& place) {
  try {
    if (loaded.exchange == nullptr) {
      return dlpack::view(tracked ? tensor.attr("detach")() : tensor, name, access, place);
    }
    nb::dlpack::dltensor borrowed;
    if (loaded.exchange->export_borrowed(tensor.ptr(), &borrowed) != 0) throw nb::python_error();
    return dlpack::view(borrowed, name, place.gpu);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    refuse("{} must be a dense tensor on {}, but has layout {} and device {} ({})", name,
           place.gpu == kNoGpu ? "the CPU" : fmt::format("cuda:{}", place.gpu),
           text_of(tensor.attr("layout")), text_of(tensor.attr("device")), summary_of(error));
  }
}

// A freed storage starts at address 0, so a view's address is then just its offset.
bool storage_is_freed(nb::handle tensor, const View& view) {
  // No storage is this large, and most memory lies higher, which saves asking torch.
  constexpr uintptr_t kBeyondAnyOffset = uintptr_t{1} << 44;
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  return address < kBeyondAnyOffset && view.bytes() != 0 &&
         address == nb::cast<uintptr_t>(loaded.storage_offset(tensor)) * view.item_bytes;
}

// What a tensor made by wrap() owns.
struct Exported {
  Block block;
  std::vector<int64_t> shape_and_strides;
  ManagedTensor managed;
};

}  // namespace

bool is_tensor(nb::handle object) { return find_torch() && is_a(object, loaded.tensor_type); }

bool is_dtype(nb::handle object) { return find_torch() && is_a(object, loaded.dtype_type); }

View view(nb::handle tensor, const char* name, Access access, const Place& place) {
  constexpr const char* kHook = "__torch_dispatch__";
  if (!tensor.type().is(loaded.tensor_type) &&
      !tensor.type().attr(kHook).is(loaded.tensor_type.attr(kHook))) {
    refuse("{} is a {}, which wraps its values; pass a plain tensor", name, class_of(tensor));
  }
  const bool tracked = requires_grad(tensor);
  if (tracked && loaded.is_grad_enabled().is(Py_True)) {
    refuse(
        "{0} requires grad, which tilewire does not track; pass {0}.detach(), or call under "
        "torch.no_grad()",
        name);
  }
  if (loaded.is_neg(tensor).is(Py_True)) {
    refuse("{0} has its negative bit set; pass {0}.resolve_neg()", name);
  }
  // Autograd must learn of the write, in case it has saved this tensor for a backward pass.
  if (access == Access::kWrite) loaded.increment_version(tensor);

  View result = exported_view(tensor, tracked, name, access, place);
  // Complex types are foreign to the library, so its own types are spared the question.
  if (result.dtype == tw_dtype{} && tensor.attr("is_conj")().is(Py_True)) {
    refuse("{0} has its conjugate bit set; pass {0}.resolve_conj()", name);
  }
  if (storage_is_freed(tensor, result)) refuse("{} has a shape but no memory", name);
  return result;
}

tw_dtype library_dtype(nb::handle dtype) {
  for (int candidate = TW_FLOAT16; candidate <= kLastDtype; ++candidate) {
    if (loaded.dtypes[candidate].is(dtype)) return static_cast<tw_dtype>(candidate);
  }
  return {};
}

nb::object wrap(Block block, tw_dtype dtype, Shape shape, int gpu, int64_t row_stride) {
  if (loaded.exchange == nullptr) {
    return loaded.module.attr("from_dlpack")(
        dlpack::exporter(std::move(block), dtype, shape, gpu, row_stride));
  }

  const size_t ndim = shape.size();
  std::vector<int64_t> numbers(2 * ndim);
  std::ranges::copy(shape, numbers.begin());
  write_strides(shape, row_stride, numbers.data() + ndim);
  auto* const exported = new Exported{std::move(block), std::move(numbers), {}};
  ManagedTensor& managed = exported->managed;
  managed.context = exported;
  managed.deleter = [](ManagedTensor* self) { delete static_cast<Exported*>(self->context); };
  managed.tensor = {.data = exported->block.data(),
                    .device = dlpack::device_from(gpu),
                    .ndim = static_cast<int32_t>(ndim),
                    .dtype = dlpack::dtype_from(dtype),
                    .shape = exported->shape_and_strides.data(),
                    .strides = exported->shape_and_strides.data() + ndim};
  void* tensor = nullptr;
  // torch owns `exported` from here, whatever it returns.
  if (loaded.exchange->import_managed(&managed, &tensor) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(tensor));
}

nb::object empty_like(nb::handle tensor, int64_t rows, int64_t cols) {
  try {
    return loaded.new_empty(tensor, nb::make_tuple(rows, cols));
  } catch (const nb::python_error& error) {
    if (!error.matches(loaded.module.attr("cuda").attr("OutOfMemoryError"))) throw;
    throw Error(TW_OUT_OF_MEMORY, summary_of(error).c_str(), -1);
  }
}

void start_cuda() { loaded.module.attr("cuda").attr("init")(); }

void* current_stream(int gpu) {
  if (loaded.exchange == nullptr) {
    const nb::object stream = loaded.module.attr("cuda").attr("current_stream")(gpu);
    return std::bit_cast<void*>(nb::cast<uintptr_t>(stream.attr("cuda_stream")));
  }
  void* stream = nullptr;
  if (loaded.exchange->current_stream(nb::device::cuda::value, gpu, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

}  // namespace tilewire::python::torch
