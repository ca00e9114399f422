#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <ringfeed/error.hpp>

namespace ringfeed {

/// Copies to a device that finish in the order they were started. One thread makes it, uses it and
/// destroys it. Destroying it waits for the copies that are left.
class CopyQueue {
 public:
  virtual ~CopyQueue() = default;

  /// `source` stays as it is until the copy has finished.
  virtual void start(void* buffer, std::size_t offset, std::span<const std::byte> source) = 0;
  /// Says whether the oldest copy has finished, and forgets it if so. With `wait`, it has.
  virtual bool finish_oldest(bool wait) = 0;
};

/// Somewhere for tensors to go. Its methods may be called from any thread. They throw Error with
/// Errc::device_failed, which is final; but allocate() may throw Errc::out_of_device_memory.
class Device {
 public:
  virtual ~Device() = default;

  /// What open_device() knows it by, like "cuda:0".
  virtual std::string name() const = 0;
  /// For people, like "NVIDIA H100 80GB HBM3".
  virtual std::string description() const = 0;
  /// The CPUs that are closest to it; none if it makes no difference.
  virtual std::vector<int> nearby_cpus() const { return {}; }

  /// A buffer of `size` bytes, never zero, on a multiple of 256.
  virtual void* allocate(std::size_t size) = 0;
  virtual void free(void* buffer) noexcept = 0;

  /// Readies whole pages for DMA. If it returns false, copies from them still work, more slowly.
  virtual bool register_host(std::span<const std::byte> /*pages*/, bool /*read_only*/) {
    return false;
  }
  virtual void unregister_host(std::span<const std::byte> /*pages*/) noexcept {}

  /// A queue that is never given more than `depth` unfinished copies.
  virtual std::unique_ptr<CopyQueue> make_queue(std::size_t depth) = 0;
  /// Copies back to the host, and waits for that.
  virtual void read(const void* buffer, std::size_t offset, std::span<std::byte> destination) = 0;
};

/// Opens "host", "cuda:N" ("cuda" is the first), or "auto": the first GPU if there is one, else the
/// host. Only "auto" falls back; otherwise a missing device throws Errc::no_device.
std::shared_ptr<Device> open_device(std::string_view name);

/// The names of the devices that are present, the best first.
std::vector<std::string> list_devices();

}  // namespace ringfeed
