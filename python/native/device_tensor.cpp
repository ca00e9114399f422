#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <ringfeed/device_tensor.hpp>

#include "arrays.hpp"
#include "dlpack_types.hpp"
#include "waiting.hpp"

namespace ringfeed::python {
namespace {

nb::object read_bytes(const DeviceTensor& tensor) {
  const auto size = static_cast<std::int64_t>(tensor.size_bytes());
  nb::object array = numpy_empty(DType::uint8, {&size, 1});
  const std::span destination(numpy_data(array), tensor.size_bytes());
  const WithoutGil waiting;
  tensor.read(destination);
  return array;
}

std::optional<std::pair<int, int>> dlpack_device(const DeviceTensor& tensor) {
  const std::optional<DLPackDevice> device = tensor.dlpack_device();
  return device ? std::optional(std::pair(device->type, device->ordinal)) : std::nullopt;
}

// An object with __dlpack__, that keeps the tensor alive; or else a copy of it on the host.
nb::object export_dlpack(nb::pointer_and_handle<DeviceTensor> self, bool as_host_copy) {
  const DeviceTensor& tensor = *self.p;
  const std::optional<DLPackDevice> device =
      as_host_copy ? DLPackDevice{nb::device::cpu::value, 0} : tensor.dlpack_device();
  const std::optional<nb::dlpack::dtype> dtype = to_dlpack_type(tensor.dtype());
  if (!device || !dtype)
    throw nb::buffer_error("DLPack lacks its dtype or its device; use numpy()");
  // An OpenCL buffer is a handle. Elsewhere the offset goes in the address, as PyTorch long ignored
  // it.
  const bool is_handle = device->type == nb::device::opencl::value;
  const std::vector<std::size_t> dims(tensor.shape().begin(), tensor.shape().end());
  const nb::object owner = as_host_copy ? read_bytes(tensor) : nb::borrow(self.h);
  void* const data = as_host_copy ? numpy_data(owner) : is_handle ? tensor.buffer() : tensor.data();
  const nb::ndarray<nb::array_api> array(data, dims.size(), dims.data(), owner, nullptr, *dtype,
                                         device->type, device->ordinal, 'C',
                                         is_handle ? tensor.offset() : 0);
  return nb::cast(array, nb::rv_policy::reference);
}

// A capsule of before DLPack 1.0 has no way to say so.
nb::handle flag_as_copy(nb::handle capsule) {
  struct Versioned {  // The start of DLManagedTensorVersioned.
    std::array<std::uint32_t, 2> version;
    void* manager;
    void* deleter;
    std::uint64_t flags;
  };
  constexpr std::uint64_t is_copied = 2;
  constexpr const char* name = "dltensor_versioned";
  if (PyCapsule_IsValid(capsule.ptr(), name) != 0) {
    static_cast<Versioned*>(PyCapsule_GetPointer(capsule.ptr(), name))->flags |= is_copied;
  }
  return capsule;
}

}  // namespace

void bind_device_tensor(nb::module_& module) {
  module.def("flag_as_copy", &flag_as_copy, "capsule"_a);
  nb::class_<DeviceTensor>(module, "DeviceMemory")
      .def_prop_ro("shape", [](const DeviceTensor& tensor) { return to_tuple(tensor.shape()); })
      .def_prop_ro("dtype", [](const DeviceTensor& tensor) { return dtype_name(tensor.dtype()); })
      .def_prop_ro("nbytes", &DeviceTensor::size_bytes)
      .def_prop_ro("device", [](const DeviceTensor& tensor) { return tensor.device()->name(); })
      .def_prop_ro("dlpack_device", &dlpack_device)
      .def("export_dlpack", &export_dlpack, "as_host_copy"_a)
      .def("record_stream", &DeviceTensor::record_stream, "stream"_a)
      .def("record_passing_stream", &detail::record_passing_stream, "stream"_a)
      .def("read", &read_bytes);
}

}  // namespace ringfeed::python
