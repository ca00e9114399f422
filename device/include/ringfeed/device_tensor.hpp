// What a Drain gives: tensors in a device's memory.
//
//     if (DeviceDataset next; drain.receive(next) == Status::ok) use(next["image"].data());
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include <ringfeed/dataset.hpp>
#include <ringfeed/device.hpp>

namespace ringfeed {

class DeviceTensor;

namespace detail {
/// As record_stream(), for a stream that may be destroyed before the tensor is.
void record_passing_stream(const DeviceTensor& tensor, std::uintptr_t stream);
}  // namespace detail

/// A tensor that has arrived on a device. Copies share its memory, which outlives the drain, and is
/// used again as soon as the last of them is destroyed, unless record_stream() holds it back.
class DeviceTensor {
 public:
  DeviceTensor(detail::Checked /*tag*/, DType dtype,
               const Shape& shape,  // NOLINT(modernize-pass-by-value): a move would copy again.
               std::size_t size, bool on_device, detail::StorageRef buffer, std::size_t offset)
      : dtype_(dtype),
        shape_(shape),
        size_(size),
        on_device_(on_device),
        buffer_(std::move(buffer)),
        offset_(offset) {}

  DType dtype() const noexcept { return dtype_; }
  const Shape& shape() const noexcept { return shape_; }
  std::size_t size_bytes() const noexcept { return size_; }

  /// False for strings and launch parameters, which stay in host memory, at data().
  bool on_device() const noexcept { return on_device_; }
  /// Null unless on_device().
  std::shared_ptr<Device> device() const noexcept;
  /// Nothing for strings, or if the device has no DLPack type.
  std::optional<DLPackDevice> dlpack_device() const;

  /// Keeps the memory from being reused or freed until all that is queued on `stream`, when the
  /// last tensor in it is destroyed, has run. The stream must last until then. It is a CUstream (0
  /// to 2 are the default ones) or a cl_command_queue; the host ignores it. Thread-safe.
  void record_stream(std::uintptr_t stream) const;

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
    constexpr bool is_bool = std::same_as<T, bool>;  // A vector of those holds bits.
    std::vector<std::conditional_t<is_bool, std::uint8_t, T>> values(size_ / sizeof(T));
    read(std::as_writable_bytes(std::span(values)));
    if constexpr (is_bool) {
      return std::vector<T>(values.begin(), values.end());
    } else {
      return values;
    }
  }

  /// One element of a tensor of strings, counted in row-major order.
  std::string_view string(std::size_t index = 0) const {
    return detail::string_at(dtype_, shape_, {static_cast<const std::byte*>(data()), size_}, index);
  }

 private:
  friend void detail::record_passing_stream(const DeviceTensor& tensor, std::uintptr_t stream);

  DType dtype_;
  Shape shape_;
  std::size_t size_;
  bool on_device_;
  detail::StorageRef buffer_;
  std::size_t offset_;
};

/// What a Drain gives: tensors on its device, with their name and structure.
using DeviceDataset = detail::BasicDataset<DeviceTensor>;

}  // namespace ringfeed
