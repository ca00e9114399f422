// The sending end of a channel, for tensors that are on a device.
//
//     Outfeed results("results", open_device("cuda:0"));
//     results.send({DeviceView(DType::float32, {64, 10}, device_address)});
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include <ringfeed/device_tensor.hpp>
#include <ringfeed/sender.hpp>

namespace ringfeed {

/// A dense row-major tensor for an Outfeed to send, in memory that someone else owns.
class DeviceView {
 public:
  /// On the Outfeed's device. `buffer` is an address there, or for OpenCL a cl_mem.
  DeviceView(DType dtype, Shape shape, const void* buffer, std::size_t offset = 0);
  DeviceView(const DeviceTensor& tensor);
  /// On the host, to go in the same dataset.
  DeviceView(const TensorView& tensor);

 private:
  friend class Outfeed;

  TensorView tensor_;  // On a device, its bytes start at the buffer's handle and are never read.
  std::size_t offset_ = 0;
  bool on_device_ = false;
  std::shared_ptr<Device> device_;  // If that is known.
};

/// Such tensors with a name or a structure, as in DatasetView.
struct DeviceDatasetView {
  std::span<const DeviceView> tensors{};
  std::string_view name{};
  std::span<const std::byte> structure{};
};

namespace detail {
using DeviceContents = Contents<DeviceView, DeviceDatasetView>;
}

/// A Sender that also takes tensors from a device, by DMA straight into its lane.
class Outfeed : public Sender {
 public:
  Outfeed(std::string_view channel, std::shared_ptr<Device> device,
          const SenderOptions& options = {});
  Outfeed(Outfeed&& other) noexcept;
  Outfeed& operator=(Outfeed&& other) noexcept;
  ~Outfeed();

  /// Returns when all that is queued on `stream` has run. Call it before sending what kernels are
  /// still writing. Streams are as in DeviceTensor::record_stream().
  void await_stream(std::uintptr_t stream);

  /// As Sender::send(). The tensors have been read by the time it returns. Errc::device_failed also
  /// aborts the Outfeed, with the error as its reason.
  void send(const detail::DeviceContents& dataset);
  [[nodiscard]] Status send(const detail::DeviceContents& dataset, Timeout timeout);

 private:
  class Reader;
  std::unique_ptr<Reader> reader_;
};

}  // namespace ringfeed
