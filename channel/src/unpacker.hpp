#pragma once

#include "assembly.hpp"
#include "destination.hpp"
#include "lane_reader.hpp"

namespace ringfeed::detail {

/// Whether a record could never be unpacked. After any other error, like a lack of address space,
/// it is worth another try.
inline bool is_senders_fault(const Error& error) {
  return error.code() == Errc::malformed_message || error.code() == Errc::corrupt_segment ||
         error.code() == Errc::too_large;
}

/// Makes datasets out of records: it checks their items, joins slices, and hands each tensor to a
/// Destination. It keeps its memory from one to the next.
class Unpacker {
 public:
  Unpacker(std::size_t lanes, std::size_t max_dataset, Deliveries& totals)
      : totals_(totals), assemblies_(lanes, Assembly(max_dataset)) {}

  /// Returns whether `record` completes a dataset. If it does, or this throws, the same record may
  /// be given again.
  [[gnu::noinline]] bool unpack(const FullEntry& record, Destination& destination);
  /// For a queue or a stream, which have no slices. If this throws, the dataset is left empty.
  void unpack_whole(const FullEntry& record, Destination& destination);
  /// Adds the last dataset that was completed to the seat's totals.
  void count_dataset() noexcept;
  /// Forgets a lane's sliced dataset. If more of it comes, that is skipped.
  void drop_slices(std::uint32_t lane) noexcept { assemblies_[lane].reset(); }

 private:
  void read_items(const FullEntry& record);
  void add_slice(Assembly& assembly, Destination& destination);
  void build(std::span<Item> items, const FullEntry& record, const Assembly* assembly,
             Destination& destination);
  void copy_text(std::span<Item> items, DatasetBase& dataset);

  Deliveries& totals_;
  std::vector<Assembly> assemblies_;  // By lane.
  BufferPool text_pool_{heap_allocator(), BufferPool::Idle::freed};
  StructureChecker structures_;

  // The first `count_` are the record's, each with the block that holds its payload, or null.
  std::vector<Item> items_;
  std::vector<const StorageRef*> blocks_;
  std::size_t count_ = 0;

  std::vector<StorageRef> buffers_;
  std::size_t payload_bytes_ = 0;
  std::size_t copied_bytes_ = 0;
};

}  // namespace ringfeed::detail
