#include "device_array.hpp"

#include <fmt/ranges.h>
#include <nanobind/stl/string.h>

#include "dlpack.hpp"

namespace tilewire::python {
namespace {

using nb::literals::operator""_a;

struct DeviceArray {
  nb::object exporter;
  nb::weakref comm;  // A result does not keep its communicator open.
  std::vector<int64_t> shape;
  tw_dtype dtype;
  int gpu;
};

// Moving the communicator to the consumer's stream orders both ways: the consumer waits for the
// call that made the array, and the memory's next use waits for the consumer.
void order_before(const DeviceArray& self, nb::handle consumer) {
  const std::optional<void*> stream = dlpack::stream_from(consumer);
  const nb::object owner = self.comm();
  if (!stream || owner.is_none()) return;
  auto& comm = nb::cast<Communicator&>(owner);
  // Closing has waited for the GPU.
  if (!comm.closed()) comm.set_stream(*stream);
}

nb::object to_capsule(const DeviceArray& self, nb::handle stream, const nb::kwargs& options) {
  locally("__dlpack__", [&] { order_before(self, stream); });
  return self.exporter.attr("__dlpack__")(**options);
}

}  // namespace

nb::object device_array(const Communicator& comm, Block block, tw_dtype dtype, Shape shape) {
  return nb::cast(DeviceArray{dlpack::exporter(std::move(block), dtype, shape, comm.gpu()),
                              nb::weakref(nb::find(comm)),
                              {shape.begin(), shape.end()},
                              dtype,
                              comm.gpu()});
}

void bind_device_array(nb::module_& module) {
  using Self = const DeviceArray&;
  nb::class_<DeviceArray>(module, "DeviceArray",
                          "A contiguous array on a GPU, for any library's from_dlpack.")
      .def_prop_ro("shape",
                   [](Self self) {
                     nb::list extents;
                     for (const int64_t extent : self.shape) extents.append(extent);
                     return nb::tuple(extents);
                   })
      .def_prop_ro("dtype", [](Self self) { return tw_dtype_name(self.dtype); })
      .def("__dlpack__", to_capsule, nb::kw_only(), "stream"_a = nb::none(), "options"_a)
      .def("__dlpack_device__", [](Self self) { return self.exporter.attr("__dlpack_device__")(); })
      .def("__repr__", [](Self self) {
        return fmt::format("<tilewire.DeviceArray {} [{}] on cuda:{}>", tw_dtype_name(self.dtype),
                           fmt::join(self.shape, ", "), self.gpu);
      });
}

}  // namespace tilewire::python
