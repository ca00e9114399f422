#pragma once

#include "unpacker.hpp"

namespace ringfeed::detail {

/// Leaves large tensors in their blocks, and puts the rest on the heap.
class HostDestination {
 public:
  using Tensor = ringfeed::Tensor;
  static constexpr std::size_t alignment = payload_alignment;

  explicit HostDestination(Seat& seat)
      : seat_(seat), pool_(heap_allocator(), BufferPool::Idle::freed) {}

  StorageRef place(const Item& item, const StorageRef& block, bool keepable) {
    if (keepable) return LentBlock::window(block, true);
    StorageRef copy = allocate(item.tensor_bytes);
    write(copy, 0, item.payload, block);
    return copy;
  }

  StorageRef allocate(std::size_t size) { return pool_.take(size); }

  void write(const StorageRef& to, std::size_t offset, Bytes bytes, const StorageRef& /*block*/) {
    copy_bytes(to.bytes() + offset, bytes);
    count(seat_.copied_bytes, bytes.size());
  }

  Packing pack(std::size_t size) { return {pool_.take(size), {}}; }
  static void deliver(const Packing& /*packing*/, std::size_t /*size*/) {}

  /// Enough for the dataset that is being received and the one before it.
  void expect(std::size_t size) { pool_.expect(3 * size); }

  static void add(std::vector<Tensor>& tensors, const Item& item, StorageRef buffer,
                  std::size_t offset) {
    const MutableBytes bytes(buffer.bytes() + offset, item.tensor_bytes);
    tensors.emplace_back(Checked{}, item.dtype, item.shape, bytes, std::move(buffer));
  }

  static void add_strings(std::vector<Tensor>& tensors, const Item& item, const StorageRef& text) {
    const MutableBytes bytes(text.bytes() + (item.payload.data() - text.bytes()),
                             item.payload.size());
    tensors.emplace_back(Checked{}, item.dtype, item.shape, bytes, text);
  }

 private:
  Seat& seat_;
  BufferPool pool_;
};

}  // namespace ringfeed::detail
