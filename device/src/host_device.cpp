#include "back_ends.hpp"
#include "copy.hpp"
#include "fail.hpp"
#include "heap.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

// The drain's own thread does the copying, so each copy has finished when start() returns.
class HostQueue final : public CopyQueue {
 public:
  void start(void* buffer, std::size_t offset, Bytes source) override {
    // Not memcpy, which streams only above a size that can be more than a chunk.
    copy_across(static_cast<std::byte*>(buffer) + offset, source);
  }
  bool finish_oldest(bool /*wait*/) override { return true; }
};

class HostDevice final : public Device {
 public:
  std::string name() const override { return "host"; }
  std::string description() const override { return "this process's memory"; }
  std::optional<DLPackDevice> dlpack_device() const override { return dlpack_host; }

  void* allocate(std::size_t size) override {
    try {
      return allocate_heap(size, 256).release();
    } catch (const std::bad_alloc&) {
      fail(Errc::out_of_device_memory,
           "the host has no memory for {} more; drop some tensors or lower the drain's prefetch",
           format_size(size));
    }
  }

  void free(void* buffer) noexcept override { FreeHeap()(buffer); }

  std::unique_ptr<CopyQueue> make_queue(std::size_t /*depth*/) override {
    return std::make_unique<HostQueue>();
  }

  void read(const void* buffer, std::size_t offset, MutableBytes destination) override {
    copy_bytes(destination.data(),
               {static_cast<const std::byte*>(buffer) + offset, destination.size()});
  }
};

}  // namespace

std::shared_ptr<Device> open_host_device() { return std::make_shared<HostDevice>(); }

}  // namespace ringfeed::detail
