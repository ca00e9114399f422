#include <ringfeed/codec.hpp>

#include "item_writer.hpp"

namespace ringfeed {
namespace {

using detail::ItemKind;
using detail::OutgoingItem;

std::vector<std::byte> encode_items(std::span<const OutgoingItem> items, Layout layout) {
  std::vector<std::byte> message(message_bytes(items, layout));
  write_items(items, layout, message.data(), detail::copy_payload);
  return message;
}

std::vector<std::byte> encode_marker(ItemKind kind, std::string_view reason) {
  std::vector<std::byte> message(sizeof(detail::ItemInfo) + reason.size());
  write_marker(kind, reason, message);
  return message;
}

}  // namespace

std::vector<std::byte> encode(const DatasetView& dataset, Layout layout) {
  detail::OutgoingItems items;
  items.assign(dataset);
  return encode_items(items.all(), layout);
}

std::vector<std::byte> encode_end() { return encode_marker(ItemKind::end, {}); }

std::vector<std::byte> encode_abnormal(std::string_view reason) {
  return encode_marker(ItemKind::abnormal, reason);
}

std::vector<std::vector<std::byte>> encode_slices(const DatasetView& dataset,
                                                  std::size_t slice_bytes, Layout layout) {
  detail::OutgoingItems items;
  items.assign(dataset);
  std::vector<std::vector<std::byte>> messages;
  for (detail::Slicer slicer(items.all(), slice_bytes); !slicer.done();) {
    const OutgoingItem piece = slicer.next();
    messages.push_back(encode_items({&piece, 1}, layout));
  }
  return messages;
}

}  // namespace ringfeed
