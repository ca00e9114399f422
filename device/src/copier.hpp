#pragma once

#include <memory>
#include <unordered_map>

#include <boost/circular_buffer.hpp>
#include <ringfeed/drain.hpp>

#include "layout.hpp"
#include "mapping.hpp"

namespace ringfeed::detail {

/// Keeps chunks in flight to a device, and holds both ends of each until it has arrived.
class Copier {
 public:
  Copier(Device& device, const DrainOptions& options, Seat& seat);
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  ~Copier();

  /// Starts copying `bytes`, which lie in `source`. Waits while too many chunks are in flight.
  void copy(const StorageRef& buffer, std::size_t offset, Bytes bytes, const StorageRef& source);
  /// The same from a lease. Its block is registered with the device the first time.
  void copy_block(const StorageRef& buffer, std::size_t offset, Bytes bytes,
                  const StorageRef& lease);

  /// Counts of chunks.
  std::uint64_t started() const { return finished_ + in_flight_.size(); }
  std::uint64_t finished() const { return finished_; }
  bool idle() const { return in_flight_.empty(); }

  /// Lets go of the chunks that have arrived.
  void poll();
  void wait_for_oldest() { finish_oldest(true); }

 private:
  struct Chunk {
    StorageRef buffer;
    StorageRef source;
  };

  struct Registration {
    std::shared_ptr<Mapping> mapping;  // A range must be unregistered before it is unmapped.
    bool accepted = false;
  };

  bool finish_oldest(bool wait);
  void register_block(const std::shared_ptr<Mapping>& mapping);
  void unregister(const Registration& registration) noexcept;

  Device& device_;
  Seat& seat_;
  std::size_t chunk_bytes_;
  boost::circular_buffer<Chunk> in_flight_;
  std::uint64_t finished_ = 0;
  std::unordered_map<const Mapping*, Registration> registrations_;
  std::unique_ptr<CopyQueue> queue_;
};

}  // namespace ringfeed::detail
