#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <ringfeed/outfeed.hpp>

#include "dlpack_types.hpp"
#include "packer.hpp"
#include "sending_end.hpp"

namespace ringfeed::python {
namespace {

/// The owner of a packed tensor whose bytes are on a device.
struct OnDevice {
  DeviceView view;
  nb::ndarray<nb::ro, nb::c_contig> foreign;
  std::optional<DeviceTensor> own;
};

HeldTensor hold_on_device(const TensorSpec& spec, OnDevice place) {
  // The packer only counts these bytes.
  const detail::Bytes unread(static_cast<const std::byte*>(nullptr), size_bytes(spec));
  return {{detail::Checked{}, spec.dtype, spec.shape, unread}, nb::cast(std::move(place))};
}

HeldTensor hold_own(const DeviceTensor& tensor) {
  return hold_on_device({tensor.dtype(), tensor.shape()}, {tensor, {}, tensor});
}

HeldTensor hold_foreign(const nb::ndarray<nb::ro, nb::c_contig>& array) {
  const std::optional<DType> dtype = from_dlpack_type(array.dtype());
  if (!dtype) throw nb::type_error("the wire format has no such dtype");
  const TensorSpec spec{*dtype, Shape({array.shape_ptr(), array.ndim()})};
  return hold_on_device(
      spec, {{spec.dtype, spec.shape, array.data_handle(), array.byte_offset()}, array, {}});
}

class PyOutfeed : public SendingEnd<Outfeed> {
 public:
  PyOutfeed(std::string_view channel, std::string_view device, std::optional<std::uint32_t> lane,
            Seconds timeout)
      : PyOutfeed(channel, open_without_gil(device),
                  {.lane = lane, .timeout = timeout_of(timeout)}) {}

  void send(nb::handle value, nb::handle reducer, Seconds timeout, std::string_view name,
            std::optional<std::uintptr_t> stream) {
    Packer packer;
    packer.pack(value, reducer);
    const DatasetView packed = packer.view(name);
    std::vector<DeviceView> tensors;
    for (std::size_t index = 0; index < packed.tensors.size(); ++index) {
      const nb::handle owner = packer.owner(index);
      tensors.push_back(nb::isinstance<OnDevice>(owner) ? nb::cast<const OnDevice&>(owner).view
                                                        : DeviceView(packed.tensors[index]));
    }
    unless_full(timeout, [&](auto& state, detail::Deadline& deadline) {
      if (stream) state.end.await_stream(*stream);
      return state.end.send(DeviceDatasetView{tensors, packed.name, packed.structure},
                            time_left(deadline));
    });
  }

  std::string_view device() const { return device_name_; }

 private:
  PyOutfeed(std::string_view channel, const std::shared_ptr<Device>& device,
            const SenderOptions& options)
      : SendingEnd(channel, device, options), device_name_(device->name()) {}

  static std::shared_ptr<Device> open_without_gil(std::string_view name) {
    const WithoutGil waiting;
    return open_device(name);
  }

  std::string device_name_;
};

}  // namespace

void bind_outfeed(nb::module_& module) {
  [[maybe_unused]] const nb::class_<OnDevice> owner(module, "OnDevice");
  module.def("hold_own", &hold_own, "memory"_a);
  module.def("hold_foreign", &hold_foreign, "capsule"_a.noconvert());
  PyOutfeed::bind_ending(nb::class_<PyOutfeed>(module, "Outfeed"))
      .def(nb::init<std::string_view, std::string_view, std::optional<std::uint32_t>, Seconds>(),
           "channel"_a, "device"_a, "lane"_a.none(), "timeout"_a.none())
      .def_prop_ro("device", &PyOutfeed::device, "The name of the device that it sends from.")
      .def("_send", &PyOutfeed::send, "value"_a.none(), "reducer"_a, "timeout"_a.none(), "name"_a,
           "stream"_a.none());
}

}  // namespace ringfeed::python
