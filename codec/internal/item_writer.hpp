#pragma once

#include <cstring>
#include <span>
#include <vector>

#include <ringfeed/codec.hpp>

#include "bytes.hpp"
#include "item.hpp"
#include "structure_check.hpp"

namespace ringfeed::detail {

/// An item about to be written. It points at the caller's dims and payload.
struct OutgoingItem {
  Role role = Role::tensor;
  ItemKind kind = ItemKind::whole;
  DType dtype = DType::uint8;
  std::uint16_t slices = 0;
  std::uint16_t slice = 0;
  std::span<const std::int64_t> dims{};
  const std::byte* payload = nullptr;  // Null if it is to be filled in place.
  std::size_t payload_bytes = 0;
  bool detached = false;  // The payload travels beside the message and takes no room in it.

  Bytes bytes() const { return {payload, payload_bytes}; }
};

/// The items of one dataset: its name, its structure, then its tensors. Keeps its memory.
class OutgoingItems {
 public:
  /// Starts a dataset of `tensors` tensors, which the caller then adds.
  void start(std::size_t tensors, std::string_view name, Bytes structure) {
    items_.clear();
    if (tensors == 0 || tensors > max_items - 2 || !name.empty() || !structure.empty()) {
      describe(tensors, name, structure);
    }
  }

  void add(DType dtype, const Shape& shape, const std::byte* payload, std::size_t bytes) {
    OutgoingItem& item = items_.emplace_back();
    item.dtype = dtype;
    item.dims = shape;
    item.payload = payload;
    item.payload_bytes = bytes;
  }

  void add(const TensorView& tensor) {
    add(tensor.dtype(), tensor.shape(), tensor.bytes().data(), tensor.bytes().size());
  }

  void assign(const DatasetView& dataset) {
    start(dataset.tensors.size(), dataset.name, dataset.structure);
    for (const TensorView& tensor : dataset.tensors) add(tensor);
  }

  std::span<OutgoingItem> all() { return items_; }

 private:
  void describe(std::size_t tensors, std::string_view name, Bytes structure);

  std::vector<OutgoingItem> items_;
  StructureChecker structures_;
};

/// Where the payload of an item whose header is at `offset` starts.
inline std::size_t payload_offset(std::size_t offset, const OutgoingItem& item, Layout layout) {
  const std::size_t end_of_dims = offset + sizeof(ItemInfo) + item.dims.size_bytes();
  return layout == Layout::aligned ? align_up(end_of_dims, payload_alignment) : end_of_dims;
}

inline std::size_t message_bytes(std::span<const OutgoingItem> items, Layout layout) {
  std::size_t offset = 0;
  for (const OutgoingItem& item : items) {
    offset = payload_offset(offset, item, layout) + (item.detached ? 0 : item.payload_bytes);
  }
  return offset;
}

inline constexpr auto copy_payload = [](const OutgoingItem& item, std::byte* place) {
  copy_bytes(place, item.bytes());
};

/// Writes the headers of `items` into `message`, which holds message_bytes(), and calls
/// `fill(item, place)` for each with the place of its payload.
template <class Fill>
void write_items(std::span<const OutgoingItem> items, Layout layout, std::byte* message,
                 Fill fill) {
  std::size_t offset = 0;
  std::uint32_t index = 0;
  for (const OutgoingItem& item : items) {
    const std::size_t payload = payload_offset(offset, item, layout);
    const std::size_t dims_bytes = payload - offset - sizeof(ItemInfo);
    // Zeroing a whole line is quicker than zeroing just the padding, and the rest is written next.
    if (layout == Layout::aligned) {
      std::memset(message + payload - payload_alignment, 0, payload_alignment);
    }
    const ItemInfo info{
        .role = item.role,
        .kind = item.kind,
        .index = index++,
        .count = static_cast<std::uint32_t>(items.size()),
        .dtype = static_cast<std::int32_t>(item.dtype),
        .rank = static_cast<std::uint32_t>(item.dims.size()),
        .dims_bytes = layout == Layout::aligned ? static_cast<std::uint32_t>(dims_bytes) : 0,
        .slices = item.slices,
        .slice = item.slice,
        .reserved = {},
        .payload_bytes = item.payload_bytes};
    std::memcpy(message + offset, &info, sizeof info);
    copy_bytes(message + offset + sizeof info, std::as_bytes(item.dims));
    fill(item, message + payload);
    offset = payload + (item.detached ? 0 : item.payload_bytes);
  }
}

/// Writes a marker at the start of `room`, which holds a header and `reason`, and returns it.
Bytes write_marker(ItemKind kind, std::string_view reason, MutableBytes room) noexcept;

/// Cuts a dataset into items of at most `slice_bytes` of payload, each a message of its own.
class Slicer {
 public:
  /// Throws if an item would need more than max_slices.
  Slicer(std::span<const OutgoingItem> items, std::size_t slice_bytes);

  bool done() const { return items_.empty(); }
  OutgoingItem next();

 private:
  std::span<const OutgoingItem> items_;
  std::size_t slice_bytes_;
  std::size_t slice_ = 0;
};

}  // namespace ringfeed::detail
