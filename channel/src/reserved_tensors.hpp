#pragma once

#include "buffer_pool.hpp"
#include "item_writer.hpp"

namespace ringfeed::detail {

/// What a Reservation shows: tensors in the lane, or in private memory if they must be sliced.
class ReservedTensors {
 public:
  const std::vector<MutableTensorView>& tensors() const { return tensors_; }
  std::optional<Structure> structure() const {
    return structure_.empty() ? std::nullopt : std::optional(StructureAccess::view(structure_));
  }
  bool is_staged() const { return static_cast<bool>(staging_); }

  void add(const OutgoingItem& item, std::byte* place) {
    if (item.role == Role::tensor) {
      tensors_.emplace_back(Checked{}, item.dtype, Shape(item.dims),
                            MutableBytes(place, item.payload_bytes));
      return;
    }
    copy_payload(item, place);
    if (item.role == Role::structure) structure_.assign(place, place + item.payload_bytes);
  }

  /// Moves `items` into private memory, so that none points at the caller's arguments any more.
  void stage(std::span<OutgoingItem> items) {
    std::size_t size = 0;
    for (const OutgoingItem& item : items) size += align_up(item.payload_bytes, payload_alignment);
    if (!pool_) pool_.emplace(heap_allocator(), BufferPool::Idle::freed);
    pool_->expect(2 * size);
    staging_ = pool_->take(size);
    tensors_.reserve(items.size());

    std::byte* place = staging_.bytes();
    for (OutgoingItem& item : items) {
      add(item, place);
      if (item.role == Role::tensor) item.dims = tensors_.back().shape();
      item.payload = place;
      place += align_up(item.payload_bytes, payload_alignment);
    }
  }

  /// The views stay, as the application may still have references to them.
  void release() noexcept { staging_ = {}; }
  void clear() noexcept {
    tensors_.clear();
    structure_.clear();
  }

 private:
  std::vector<MutableTensorView> tensors_;
  std::vector<std::byte> structure_;
  std::optional<BufferPool> pool_;
  StorageRef staging_;
};

}  // namespace ringfeed::detail
