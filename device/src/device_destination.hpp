#pragma once

#include <unordered_set>

#include "copier.hpp"
#include "device_pool.hpp"
#include "heap.hpp"
#include "host_datasets.hpp"
#include "system.hpp"

namespace ringfeed::detail {

// Whole pages of the heap, registered for DMA. They never leave the drain's thread.
class StagingAllocator final : public Allocator {
 public:
  explicit StagingAllocator(Device& device) : device_(device) {}

  void* allocate(std::size_t size) override {
    HeapBytes memory = allocate_heap(size, page_size());
    const Bytes pages = pages_of(memory.get(), size);
    std::memset(memory.get(), 0, pages.size());  // The padding between tensors is copied too.
    if (device_.register_host(pages, false)) registered_.insert(memory.get());
    return memory.release();
  }

  void free(void* address, std::size_t size) noexcept override {
    if (registered_.erase(address) != 0) device_.unregister_host(pages_of(address, size));
    FreeHeap()(address);
  }

 private:
  static Bytes pages_of(const void* address, std::size_t size) {
    return {static_cast<const std::byte*>(address), align_up(size, page_size())};
  }

  Device& device_;
  std::unordered_set<const void*> registered_;
};

/// Copies large tensors to the device from their blocks, and small ones from one staging buffer.
/// A dataset whose name asks for it stays on the host.
class DeviceDestination final : public DestinationOf<DeviceTensor> {
 public:
  DeviceDestination(const std::shared_ptr<Device>& device, Copier& copier, DatasetReader& reader,
                    const DrainOptions& options)
      : DestinationOf(256),  // The alignment that DLPack asks for.
        copier_(copier),
        prefetch_(options.prefetch),
        buffers_(device, options.device_memory.value_or(~std::size_t{0})),
        staging_(std::make_shared<StagingAllocator>(*device)),
        host_(reader) {}

  StorageRef place(const Item& item, const StorageRef& block, bool keepable) override {
    if (on_host()) return host_.place(item, block, keepable);
    StorageRef buffer = allocate(item.tensor_bytes);
    write(buffer, 0, item.payload, block);
    return buffer;
  }

  StorageRef allocate(std::size_t size) override {
    return on_host() ? host_.allocate(size) : buffers_.take(size, copier_.queue());
  }

  void write(const StorageRef& to, std::size_t offset, Bytes bytes,
             const StorageRef& block) override {
    on_host() ? host_.write(to, offset, bytes, block)
              : copier_.copy_block(to, offset, bytes, block);
  }

  Packing pack(std::size_t size, std::size_t dataset_bytes) override {
    // Enough for what is prefetched and what the application is using.
    buffers_.expect((prefetch_ + 2) * dataset_bytes);
    staging_.expect((prefetch_ + 2) * dataset_bytes);
    if (size == 0) return {};
    if (on_host()) return host_.pack(size, dataset_bytes);
    StorageRef staging = staging_.take(size);
    return {allocate(size), std::move(staging)};
  }

  void deliver_staged(const Packing& packing, std::size_t size) override {
    copier_.copy(packing.buffer, 0, {packing.bytes(), size}, packing.staging);
  }

  void add(const Item& item, StorageRef buffer, std::size_t offset) override {
    const bool on_device = item.dtype != DType::string && !on_host();
    if (!buffer && on_device) buffer = buffers_.nothing();
    tensors().emplace_back(Checked{}, item.dtype, item.shape, item.size_bytes(), on_device,
                           std::move(buffer), offset);
  }

 private:
  bool on_host() const { return stays_on_host(name_); }

  Copier& copier_;
  std::size_t prefetch_;
  DevicePool buffers_;
  BufferPool staging_;
  HostDestination host_;
};

}  // namespace ringfeed::detail
