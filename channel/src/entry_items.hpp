#pragma once

#include <span>
#include <vector>

#include "item_reader.hpp"
#include "lane_reader.hpp"

namespace ringfeed::detail {

/// The items of one record, each with the block that holds its payload, if any. Keeps its memory.
class EntryItems {
 public:
  /// Throws FormatError.
  void read(const FullEntry& record) {
    auto block = record.blocks.begin();
    size_ = 0;
    for (ItemReader reader(record.bytes); !reader.done(); ++size_) {
      if (size_ == items_.size()) {
        items_.emplace_back();
        blocks_.emplace_back();
      }
      const bool detached = block != record.blocks.end() && block->label == size_;
      const Bytes payload = detached ? block->bytes() : Bytes();
      blocks_[size_] = detached ? &(block++)->lease : nullptr;
      reader.next(items_[size_], detached ? &payload : nullptr);
    }
    const Item& last = items_[size_ - 1];
    if (block != record.blocks.end()) {
      refuse_item(last, "cnt", offsetof(ItemInfo, count), "a block belongs to no item");
    }
    const bool ends_dataset = last.kind == ItemKind::whole || last.kind == ItemKind::last_slice;
    if (is_marker(last.kind) || ends_dataset != ((record.part & last_part) != 0) ||
        (last.kind == ItemKind::whole && record.part != only_part)) {
      refuse_item(last, "dataType", offsetof(ItemInfo, kind), "it does not suit its entry");
    }
  }

  std::span<Item> all() { return {items_.data(), size_}; }
  /// Null if the payload is in the record.
  const StorageRef* block_of(std::size_t index) const { return blocks_[index]; }

 private:
  std::vector<Item> items_;
  std::vector<const StorageRef*> blocks_;
  std::size_t size_ = 0;
};

}  // namespace ringfeed::detail
