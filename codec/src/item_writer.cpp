#include "item_writer.hpp"

#include <array>

#include "fail.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

OutgoingItem string_item(Role role, Bytes payload) {
  return {.role = role,
          .dtype = DType::string,
          .payload = payload.data(),
          .payload_bytes = payload.size()};
}

std::size_t slices_of(const OutgoingItem& item, std::size_t slice_bytes) {
  return item.payload_bytes == 0 ? 1 : (item.payload_bytes - 1) / slice_bytes + 1;
}

}  // namespace

void OutgoingItems::describe(std::size_t tensors, std::string_view name, Bytes structure) {
  if (tensors > max_items - 2) {
    fail(Errc::too_large, "a dataset has {} tensors, and the limit is {}; stack some of them",
         tensors, max_items - 2);
  }
  // A message of no items would be no bytes, like a file cut off at its start.
  static constexpr std::array<std::byte, 5> empty_list{
      static_cast<std::byte>(Structure::Kind::list)};
  if (tensors == 0 && name.empty() && structure.empty()) structure = empty_list;

  if (!name.empty()) items_.push_back(string_item(Role::name, as_bytes(name)));
  if (!structure.empty()) {
    if (const auto fault = structures_.fault(structure, tensors)) {
      fail(Errc::invalid_argument, "the dataset's structure is not valid: {}", *fault);
    }
    items_.push_back(string_item(Role::structure, structure));
  }
}

Bytes write_marker(ItemKind kind, std::string_view reason, MutableBytes room) noexcept {
  const OutgoingItem marker{.kind = kind,
                            .dtype = static_cast<DType>(marker_dtype),
                            .payload = as_bytes(reason).data(),
                            .payload_bytes = reason.size()};
  write_items({&marker, 1}, Layout::packed, room.data(), copy_payload);
  return room.first(sizeof(ItemInfo) + reason.size());
}

Slicer::Slicer(std::span<const OutgoingItem> items, std::size_t slice_bytes)
    : items_(items), slice_bytes_(slice_bytes) {
  if (slice_bytes == 0) fail(Errc::invalid_argument, "a slice must hold a byte at least");
  for (const OutgoingItem& item : items) {
    if (slices_of(item, slice_bytes) > max_slices) {
      fail(Errc::too_large,
           "a tensor of {} needs more than {} slices of {}; raise the capacity or the slice size",
           format_size(item.payload_bytes), max_slices, format_size(slice_bytes));
    }
  }
}

OutgoingItem Slicer::next() {
  OutgoingItem piece = items_.front();
  const std::size_t slices = slices_of(piece, slice_bytes_);
  if (slices > 1) {
    const std::size_t offset = slice_ * slice_bytes_;
    piece.slices = static_cast<std::uint16_t>(slices);
    piece.slice = static_cast<std::uint16_t>(slice_);
    piece.payload += offset;
    piece.payload_bytes = std::min(slice_bytes_, piece.payload_bytes - offset);
  }
  if (++slice_ == slices) {
    slice_ = 0;
    items_ = items_.subspan(1);
  }
  piece.kind = done() ? ItemKind::last_slice : ItemKind::slice;
  return piece;
}

}  // namespace ringfeed::detail
