#include "numpy.hpp"

#include <numpy/arrayobject.h>

#include <array>
#include <type_traits>

namespace tilewire::python::numpy {
namespace {

static_assert(std::is_same_v<npy_intp, int64_t>, "shapes and strides are passed on as they are");

// Set by load() and never released.
std::array<nb::handle, kLastDtype + 1> dtypes;  // By tw_dtype.
nb::handle uint8;

PyArray_Descr* as_descr(nb::handle dtype) { return reinterpret_cast<PyArray_Descr*>(dtype.ptr()); }

nb::object checked(void* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(result));
}

void require_plain_bytes(PyArray_Descr* type, const char* name) {
  if (PyDataType_REFCHK(type)) refuse("{} holds references to objects, not plain values", name);
  if (!PyArray_ISNBO(type->byteorder)) {
    refuse("{} is byte-swapped ({}); convert it to the native byte order", name,
           text_of(reinterpret_cast<PyObject*>(type)));
  }
}

nb::object array_over(void* data, nb::handle dtype, Shape shape, const int64_t* strides) {
  return checked(PyArray_NewFromDescr(&PyArray_Type, as_descr(dtype.inc_ref()),
                                      static_cast<int>(shape.size()), shape.data(), strides, data,
                                      NPY_ARRAY_WRITEABLE, nullptr));
}

}  // namespace

void load() {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  nb::module_::import_("ml_dtypes");  // Teaches NumPy the name "bfloat16".
  for (int dtype = TW_FLOAT16; dtype <= kLastDtype; ++dtype) {
    dtypes[dtype] = dtype_from(nb::str(tw_dtype_name(static_cast<tw_dtype>(dtype)))).release();
  }
  uint8 = dtype_from(nb::str("uint8")).release();
}

bool is_array(nb::handle object) { return PyArray_Check(object.ptr()); }

View view(nb::handle array, const char* name, Access access) {
  if (!PyArray_CheckExact(array.ptr()) &&
      nb::isinstance(array, nb::module_::import_("numpy.ma").attr("MaskedArray"))) {
    refuse("{0} is a masked array, whose mask would be lost; pass {0}.filled(value)", name);
  }
  auto* const object = reinterpret_cast<PyArrayObject*>(array.ptr());
  if (access == Access::kWrite && !PyArray_ISWRITEABLE(object)) refuse("{} is read-only", name);
  PyArray_Descr* const type = PyArray_DESCR(object);
  require_plain_bytes(type, name);
  return {.data = PyArray_DATA(object),
          .shape = {PyArray_DIMS(object), static_cast<size_t>(PyArray_NDIM(object))},
          .strides = PyArray_STRIDES(object),
          .item_bytes = PyArray_ITEMSIZE(object),
          .dtype = library_dtype(reinterpret_cast<PyObject*>(type)),
          .pin = {}};
}

nb::object from_buffer(nb::handle object) {
  // Through a memoryview, or NumPy would take `bytes` for a string.
  return checked(PyArray_FROM_O(checked(PyMemoryView_FromObject(object.ptr())).ptr()));
}

nb::object dtype_from(nb::handle spec) {
  PyArray_Descr* type = nullptr;
  // NumPy itself would read None as float64.
  if (spec.is_none() || PyArray_DescrConverter(spec.ptr(), &type) != NPY_SUCCEED) {
    PyErr_Clear();
    refuse("dtype is {}, which names no type", text_of(nb::repr(spec)));
  }
  nb::object dtype = checked(type);
  require_plain_bytes(type, "dtype");
  return dtype;
}

nb::handle dtype_from(tw_dtype dtype) { return dtypes[dtype]; }

nb::handle byte_dtype() { return uint8; }

tw_dtype library_dtype(nb::handle dtype) {
  int number = as_descr(dtype)->type_num;
  if (number == NPY_LONGLONG) number = NPY_INT64;  // NumPy has two names for the one type.
  for (int candidate = TW_FLOAT16; candidate <= kLastDtype; ++candidate) {
    if (as_descr(dtypes[candidate])->type_num == number) return static_cast<tw_dtype>(candidate);
  }
  return {};
}

int64_t item_bytes(nb::handle dtype) { return PyDataType_ELSIZE(as_descr(dtype)); }

nb::object wrap(Block block, nb::handle dtype, Shape shape, const int64_t* strides) {
  nb::object array = array_over(block.data(), dtype, shape, strides);
  if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()),
                            std::move(block).into_owner().release().ptr()) != 0) {
    throw nb::python_error();
  }
  return array;
}

nb::object alias(const View& view) {
  std::vector<int64_t> strides(view.shape.size());
  for (size_t axis = 0; axis < strides.size(); ++axis) strides[axis] = view.stride_bytes(axis);
  const nb::object dtype = dtype_from(nb::str(fmt::format("V{}", view.item_bytes).c_str()));
  return array_over(view.data, dtype, view.shape, strides.data());
}

}  // namespace tilewire::python::numpy
