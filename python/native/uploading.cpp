#include "uploading.hpp"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "arrays.hpp"
#include "waiting.hpp"

namespace ringfeed::python {
namespace {

OpenDevice open_for_uploads(std::string_view name) {
  const WithoutGil waiting;
  return {open_device(name)};
}

StreamMark mark_stream(const OpenDevice& opened, std::uintptr_t stream) {
  StreamMark mark{opened.device, opened.device->make_fence()};
  if (mark.fence && !mark.fence->place(stream)) {
    fail(Errc::invalid_argument,
         "the current stream is capturing a graph; take the batch before the capture");
  }
  return mark;
}

}  // namespace

PyUploader::PyUploader(const OpenDevice& device) {
  const WithoutGil waiting;
  uploader_ = std::make_unique<detail::Uploader>(device.device);
}

detail::Uploader& PyUploader::get() const {
  if (!uploader_) fail(Errc::invalid_argument, "the uploader is closed; make a new one");
  return *uploader_;
}

void PyUploader::fill(const std::vector<Copy>& copies, const StreamMark& after) {
  std::vector<detail::Uploader::Copy> ranges;
  ranges.reserve(copies.size());
  for (const auto& [to, from, size] : copies) {
    ranges.push_back({std::bit_cast<void*>(to), {std::bit_cast<const std::byte*>(from), size}});
  }
  detail::Uploader& uploader = get();
  const WithoutGil waiting;
  uploader.fill(ranges, after.fence.get());
}

std::vector<DeviceTensor> PyUploader::upload(const nb::list& raw_tensors,
                                             std::size_t datasets_held) {
  std::vector<TensorView> tensors;
  for (const nb::handle each : raw_tensors) tensors.push_back(nb::cast<HeldTensor&>(each).view);
  detail::Uploader& uploader = get();
  const WithoutGil waiting;
  return uploader.upload(tensors, datasets_held);
}

void PyUploader::close() noexcept {
  // A forked child has no such thread, and that thread's data may be half changed.
  if (origin_.inherited()) static_cast<void>(uploader_.release());
  if (!uploader_) return;
  std::unique_ptr<detail::Uploader> closing = std::move(uploader_);
  const WithoutGil waiting;
  closing.reset();
}

void bind_uploading(nb::module_& module) {
  [[maybe_unused]] const nb::class_<StreamMark> mark(module, "StreamMark");
  nb::class_<OpenDevice>(module, "OpenDevice").def("mark", &mark_stream, "stream"_a);
  module.def("open_device", &open_for_uploads, "name"_a);
  nb::class_<PyUploader>(module, "Uploader")
      .def(nb::init<const OpenDevice&>(), "device"_a)
      .def("fill", &PyUploader::fill, "copies"_a, "after"_a)
      .def("upload", &PyUploader::upload, "raw_tensors"_a, "datasets_held"_a)
      .def_prop_ro("refused_pins",
                   [](const PyUploader& self) { return self.get().totals().refused_pins; })
      .def("close", &PyUploader::close);
}

}  // namespace ringfeed::python
