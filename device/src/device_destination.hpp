#pragma once

#include "copier.hpp"
#include "unpacker.hpp"

namespace ringfeed::detail {

/// Copies large tensors to the device from their blocks, and small ones from one staging buffer.
class DeviceDestination {
 public:
  using Tensor = DeviceTensor;
  static constexpr std::size_t alignment = 256;  // As DLPack asks.

  DeviceDestination(const std::shared_ptr<Device>& device, Copier& copier, std::size_t prefetch);

  StorageRef place(const Item& item, const StorageRef& block, bool /*keepable*/) {
    StorageRef buffer = allocate(item.tensor_bytes);
    write(buffer, 0, item.payload, block);
    return buffer;
  }

  StorageRef allocate(std::size_t size) { return buffers_.take(size); }

  void write(const StorageRef& to, std::size_t offset, Bytes bytes, const StorageRef& block) {
    copier_.copy_block(to, offset, bytes, block);
  }

  Packing pack(std::size_t size) { return {buffers_.take(size), staging_.take(size)}; }

  void deliver(const Packing& packing, std::size_t size) {
    copier_.copy(packing.buffer, 0, {packing.bytes(), size}, packing.staging);
  }

  /// Enough for what is prefetched and what the application is using.
  void expect(std::size_t size) {
    buffers_.expect((prefetch_ + 2) * size);
    staging_.expect((prefetch_ + 2) * size);
  }

  void add(std::vector<Tensor>& tensors, const Item& item, StorageRef buffer, std::size_t offset) {
    tensors.emplace_back(Checked{}, item.dtype, item.shape, item.tensor_bytes, &device_,
                         std::move(buffer), offset);
  }

  static void add_strings(std::vector<Tensor>& tensors, const Item& item, const StorageRef& text) {
    tensors.emplace_back(Checked{}, item.dtype, item.shape, item.payload.size(), nullptr, text,
                         static_cast<std::size_t>(item.payload.data() - text.bytes()));
  }

 private:
  Device& device_;
  Copier& copier_;
  std::size_t prefetch_;
  BufferPool buffers_;
  BufferPool staging_;
};

}  // namespace ringfeed::detail
