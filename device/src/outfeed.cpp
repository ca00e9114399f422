#include <ringfeed/outfeed.hpp>

#include "dataset_writer.hpp"
#include "fail.hpp"
#include "registrations.hpp"
#include "trace.hpp"

namespace ringfeed {
namespace {

TensorView unread_view(DType dtype, const Shape& shape, const void* buffer, std::size_t size) {
  return {detail::Checked{}, dtype, shape, {static_cast<const std::byte*>(buffer), size}};
}

TensorView checked_view(const TensorSpec& spec, const void* buffer) {
  if (spec.dtype == DType::string) {
    detail::fail(Errc::invalid_argument, "a device holds no strings; send them as a TensorView");
  }
  const std::size_t size = size_bytes(spec);
  if (buffer == nullptr && size != 0) {
    detail::fail(Errc::invalid_argument, "a tensor of {} bytes has a null buffer", size);
  }
  return unread_view(spec.dtype, spec.shape, buffer, size);
}

// Before the lane is taken, or the refusal would reach the receiver as an abort.
std::string_view if_there_is(const Device* device, std::string_view channel) {
  if (device == nullptr) {
    detail::fail(Errc::invalid_argument, "an outfeed needs a device; see open_device()");
  }
  return channel;
}

// A device's failure is final, so the receiver must not wait for more.
template <class Action>
auto aborting_if_device_fails(Sender& sender, Action action) {
  try {
    return action();
  } catch (const Error& error) {
    if (error.code() == Errc::device_failed) sender.abort(error.what());
    throw;
  }
}

}  // namespace

DeviceView::DeviceView(DType dtype, Shape shape, const void* buffer, std::size_t offset)
    : tensor_(checked_view({dtype, std::move(shape)}, buffer)), offset_(offset), on_device_(true) {}

DeviceView::DeviceView(const DeviceTensor& tensor)
    : tensor_(unread_view(tensor.dtype(), tensor.shape(), tensor.buffer(), tensor.size_bytes())),
      offset_(tensor.offset()),
      on_device_(tensor.on_device()),
      device_(tensor.device()) {}

// NOLINTNEXTLINE(modernize-pass-by-value): a move would copy again.
DeviceView::DeviceView(const TensorView& tensor) : tensor_(tensor) {}

/// Brings the tensors of one dataset after another into the lane. Keeps its memory.
class Outfeed::Reader final : public detail::PayloadSource {
 public:
  explicit Reader(std::shared_ptr<Device> device)
      : device_(std::move(device)), registrations_(*device_) {}

  void await_stream(std::uintptr_t stream) {
    if (!fence_) fence_ = device_->make_fence();
    if (!fence_) return;
    if (!fence_->place(stream)) {
      detail::fail(Errc::invalid_argument,
                   "the stream is capturing a graph, so it runs nothing; send after the capture");
    }
    fence_->wait();
  }

  /// The same dataset for the writer, which then calls fetch().
  detail::ViewContents describe(const detail::DeviceContents& dataset) {
    sources_.clear();
    list_.clear();
    dict_.clear();
    if (dataset.dict) {
      for (const auto& [key, tensor] : *dataset.dict) dict_.push_back({key, add(tensor)});
      return dict_;
    }
    for (const DeviceView& tensor : dataset.list.tensors) list_.push_back(add(tensor));
    return DatasetView{list_, dataset.list.name, dataset.list.structure};
  }

  void fetch(std::size_t tensor, std::size_t offset, detail::MutableBytes place,
             const std::shared_ptr<detail::Mapping>* block) override {
    const DeviceView& source = *sources_[tensor];
    const std::byte* const buffer = source.tensor_.bytes().data();
    if (!source.on_device_) {
      detail::copy_bytes(place.data(), {buffer + source.offset_ + offset, place.size()});
      return;
    }
    if (block != nullptr) registrations_.ensure(*block);
    const detail::Nanoseconds start = detail::trace::begin();
    device_->read(buffer, source.offset_ + offset, place);
    detail::trace::end("copy from device", start);
  }

 private:
  const TensorView& add(const DeviceView& view) {
    if (view.device_ && view.device_ != device_ && view.device_->name() != device_->name()) {
      detail::fail(Errc::invalid_argument,
                   "tensor {} is on {}, and this outfeed reads {}; make one for that device",
                   sources_.size(), view.device_->name(), device_->name());
    }
    sources_.push_back(&view);
    return view.tensor_;
  }

  std::shared_ptr<Device> device_;
  detail::Registrations registrations_;
  std::unique_ptr<Fence> fence_;
  std::vector<const DeviceView*> sources_;
  std::vector<TensorView> list_;
  std::vector<Named<TensorView>> dict_;
};

Outfeed::Outfeed(std::string_view channel, std::shared_ptr<Device> device,
                 const SenderOptions& options)
    : Sender(if_there_is(device.get(), channel), options),
      reader_(std::make_unique<Reader>(std::move(device))) {}
Outfeed::Outfeed(Outfeed&& other) noexcept = default;
Outfeed& Outfeed::operator=(Outfeed&& other) noexcept = default;
Outfeed::~Outfeed() = default;

void Outfeed::await_stream(std::uintptr_t stream) {
  aborting_if_device_fails(*this, [&] { reader_->await_stream(stream); });
}

void Outfeed::send(const detail::DeviceContents& dataset) {
  static_cast<void>(send(dataset, forever));
}

Status Outfeed::send(const detail::DeviceContents& dataset, Timeout timeout) {
  detail::Deadline deadline(timeout);
  return aborting_if_device_fails(*this, [&] {
    return detail::DatasetWriter::of(*this).send(reader_->describe(dataset), deadline,
                                                 reader_.get());
  });
}

}  // namespace ringfeed
