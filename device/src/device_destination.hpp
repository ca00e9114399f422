#pragma once

#include "copier.hpp"
#include "device_pool.hpp"
#include "host_datasets.hpp"
#include "host_destination.hpp"

namespace ringfeed::detail {

/// Copies large tensors to the device from their blocks, and small ones from one staging buffer.
/// A dataset whose name asks for it stays on the host.
class DeviceDestination {
 public:
  using Tensor = DeviceTensor;
  static constexpr std::size_t alignment = 256;  // As DLPack asks.

  DeviceDestination(const std::shared_ptr<Device>& device, Copier& copier, Seat& seat,
                    const DrainOptions& options);

  /// Call before each record. The unpacker names `dataset` before it places a tensor, unless that
  /// comes in slices: then `slices_stay_on_host` is set.
  void aim(const DeviceDataset& dataset, std::optional<bool> slices_stay_on_host) {
    dataset_ = &dataset;
    slices_stay_on_host_ = slices_stay_on_host;
  }

  StorageRef place(const Item& item, const StorageRef& block, bool keepable) {
    if (on_host()) return host_.place(item, block, keepable);
    StorageRef buffer = allocate(item.tensor_bytes);
    write(buffer, 0, item.payload, block);
    return buffer;
  }

  StorageRef allocate(std::size_t size) {
    return on_host() ? host_.allocate(size) : buffers_.take(size, copier_.queue());
  }

  void write(const StorageRef& to, std::size_t offset, Bytes bytes, const StorageRef& block) {
    if (on_host()) {
      host_.write(to, offset, bytes, block);
    } else {
      copier_.copy_block(to, offset, bytes, block);
    }
  }

  Packing pack(std::size_t size) {
    if (on_host()) return host_.pack(size);
    StorageRef staging = staging_.take(size);
    return {allocate(size), std::move(staging)};
  }

  void deliver(const Packing& packing, std::size_t size) {
    if (packing.staging) copier_.copy(packing.buffer, 0, {packing.bytes(), size}, packing.staging);
  }

  /// Enough for what is prefetched and what the application is using.
  void expect(std::size_t size) {
    buffers_.expect((prefetch_ + 2) * size);
    staging_.expect((prefetch_ + 2) * size);
  }

  void add(std::vector<Tensor>& tensors, const Item& item, StorageRef buffer, std::size_t offset) {
    if (!buffer && !on_host()) buffer = buffers_.nothing();
    tensors.emplace_back(Checked{}, item.dtype, item.shape, item.tensor_bytes, !on_host(),
                         std::move(buffer), offset);
  }

  static void add_strings(std::vector<Tensor>& tensors, const Item& item, const StorageRef& text) {
    tensors.emplace_back(Checked{}, item.dtype, item.shape, item.payload.size(), false, text,
                         static_cast<std::size_t>(item.payload.data() - text.bytes()));
  }

 private:
  // One or the other decides for the whole dataset, so that a buffer is what its tensor says it is.
  bool on_host() const { return slices_stay_on_host_.value_or(stays_on_host(dataset_->name())); }

  Copier& copier_;
  std::size_t prefetch_;
  DevicePool buffers_;
  BufferPool staging_;
  HostDestination host_;
  const DeviceDataset* dataset_ = nullptr;
  std::optional<bool> slices_stay_on_host_;
};

}  // namespace ringfeed::detail
