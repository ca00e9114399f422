#include "device_destination.hpp"

#include <unordered_set>

#include "heap.hpp"
#include "system.hpp"

namespace ringfeed::detail {
namespace {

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

}  // namespace

DeviceDestination::DeviceDestination(const std::shared_ptr<Device>& device, Copier& copier,
                                     DatasetReader& reader, const DrainOptions& options)
    : DestinationOf(256),  // The alignment that DLPack asks for.
      copier_(copier),
      prefetch_(options.prefetch),
      buffers_(device, options.device_memory.value_or(~std::size_t{0})),
      staging_(std::make_shared<StagingAllocator>(*device)),
      host_(reader) {}

}  // namespace ringfeed::detail
