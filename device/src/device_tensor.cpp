#include <ringfeed/device_tensor.hpp>

#include "back_ends.hpp"
#include "bytes.hpp"
#include "device_pool.hpp"
#include "fail.hpp"

namespace ringfeed {

std::shared_ptr<Device> DeviceTensor::device() const noexcept {
  return on_device_ ? detail::DeviceBuffer::of(buffer_).device() : nullptr;
}

std::optional<DLPackDevice> DeviceTensor::dlpack_device() const {
  if (dtype_ == DType::string) return std::nullopt;
  return on_device_ ? detail::DeviceBuffer::of(buffer_).device()->dlpack_device()
                    : detail::dlpack_host;
}

void DeviceTensor::record_stream(std::uintptr_t stream) const {
  if (on_device_) detail::DeviceBuffer::of(buffer_).add_stream(stream, false);
}

void detail::record_passing_stream(const DeviceTensor& tensor, std::uintptr_t stream) {
  if (tensor.on_device_) DeviceBuffer::of(tensor.buffer_).add_stream(stream, true);
}

void DeviceTensor::read(std::span<std::byte> destination) const {
  if (destination.size() != size_) {
    detail::fail(Errc::invalid_argument, "the tensor has {} bytes, not {}; use size_bytes()", size_,
                 destination.size());
  }
  if (!on_device()) {
    detail::copy_bytes(destination.data(), {buffer_.bytes() + offset_, size_});
  } else if (size_ != 0) {
    detail::DeviceBuffer::of(buffer_).device()->read(buffer(), offset_, destination);
  }
}

}  // namespace ringfeed
