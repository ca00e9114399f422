#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include <ringfeed/device.hpp>

#include "buffer_pool.hpp"
#include "fork.hpp"

namespace ringfeed::detail {

inline constexpr std::size_t device_alignment = 256;  // What DLPack asks for.

/// Device memory, and the streams whose work must have run before it is written again or freed.
class DeviceBuffer final : public Storage {
 public:
  /// With a size of zero it has no memory, and only keeps the device alive.
  DeviceBuffer(std::shared_ptr<Device> device, std::size_t size);
  ~DeviceBuffer() override;

  static DeviceBuffer& of(const StorageRef& buffer) {
    return *static_cast<DeviceBuffer*>(buffer.get());
  }

  const std::shared_ptr<Device>& device() const noexcept { return device_; }
  void add_stream(std::uintptr_t stream, bool may_be_destroyed);

 private:
  friend class DevicePool;

  struct Use {
    std::unique_ptr<Fence> fence;
    std::uintptr_t stream = 0;
  };

  void recycle() noexcept override;
  /// False if some stream cannot be fenced yet.
  bool place_fences();

  Origin origin_;
  std::shared_ptr<Device> device_;
  StorageRef slot_;  // Its place in the pool, while it is in use.

  // The first `used_` count, and the first `fenced_` of those are placed. The rest are spare.
  std::mutex mutex_;  // For add_stream(). All else happens while the buffer has no user.
  std::vector<Use> uses_;
  std::size_t used_ = 0;
  std::size_t fenced_ = 0;
};

/// A drain's device memory: at most `limit` bytes, in use or idle.
class DevicePool {
 public:
  DevicePool(const std::shared_ptr<Device>& device, std::size_t limit);

  /// A DeviceBuffer. What `queue` copies from now on waits for its last user's streams.
  StorageRef take(std::size_t size, CopyQueue& queue);
  /// The DeviceBuffer of all empty tensors.
  const StorageRef& nothing() const noexcept { return nothing_; }
  void expect(std::size_t bytes) noexcept { slots_.expect(bytes); }

 private:
  BufferPool slots_;  // The address of each is a DeviceBuffer.
  std::vector<StorageRef> unfenced_;
  StorageRef nothing_;
};

}  // namespace ringfeed::detail
