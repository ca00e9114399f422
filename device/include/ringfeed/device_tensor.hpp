#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include <ringfeed/dataset.hpp>
#include <ringfeed/device.hpp>

namespace ringfeed {

/// A tensor that has arrived on a device. Copies share its memory, which outlives the drain, and is
/// used again as soon as the last of them is destroyed: let your kernels finish before that.
class DeviceTensor {
 public:
  DeviceTensor(detail::Checked /*tag*/, DType dtype,
               const Shape& shape,  // NOLINT(modernize-pass-by-value): a move would copy again.
               std::size_t size, Device* device, detail::StorageRef buffer, std::size_t offset)
      : dtype_(dtype),
        shape_(shape),
        size_(size),
        device_(device),
        buffer_(std::move(buffer)),
        offset_(offset) {}

  DType dtype() const noexcept { return dtype_; }
  const Shape& shape() const noexcept { return shape_; }
  std::size_t size_bytes() const noexcept { return size_; }

  /// False for strings, which stay in host memory.
  bool on_device() const noexcept { return dtype_ != DType::string; }

  /// What Device::allocate() gave, and the tensor's place in it. An empty tensor may have none.
  void* buffer() const noexcept { return buffer_.address(); }
  std::size_t offset() const noexcept { return offset_; }
  /// The two together, on a device whose buffers are addresses, as CUDA's and the host's are.
  void* data() const noexcept { return buffer_.bytes() + offset_; }

  /// Copies it to `destination`, which holds size_bytes().
  void read(std::span<std::byte> destination) const;

  /// The elements, copied to the host. Throws if T is not the dtype.
  template <Element T>
  std::vector<T> to_vector() const {
    detail::check_cast(dtype_, dtype_of<T>, nullptr, 1);
    std::vector<T> values(size_ / sizeof(T));
    read(std::as_writable_bytes(std::span(values)));
    return values;
  }

  /// One element of a tensor of strings, counted in row-major order.
  std::string_view string(std::size_t index = 0) const {
    return detail::string_at(dtype_, shape_, {static_cast<const std::byte*>(data()), size_}, index);
  }

 private:
  DType dtype_;
  Shape shape_;
  std::size_t size_;
  Device* device_;  // Kept alive by the buffer.
  detail::StorageRef buffer_;
  std::size_t offset_;
};

using DeviceDataset = detail::BasicDataset<DeviceTensor>;

}  // namespace ringfeed
