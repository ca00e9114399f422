#pragma once

#include <memory>

#include <boost/circular_buffer.hpp>
#include <ringfeed/drain.hpp>

#include "dataset_reader.hpp"
#include "registrations.hpp"

namespace ringfeed::detail {

/// Keeps chunks in flight to a device, and holds both ends of each until it has arrived.
class Copier {
 public:
  Copier(Device& device, const DrainOptions& options, DatasetReader& reader);
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;

  CopyQueue& queue() { return *queue_; }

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
    Nanoseconds started_at;  // For the trace.
  };

  bool finish_oldest(bool wait);

  Registrations registrations_;
  DatasetReader& reader_;
  std::size_t chunk_bytes_;
  boost::circular_buffer<Chunk> in_flight_;
  std::uint64_t finished_ = 0;
  Nanoseconds last_finished_at_{0};   // For the trace.
  std::unique_ptr<CopyQueue> queue_;  // Last: it waits for the chunks before their memory goes.
};

}  // namespace ringfeed::detail
