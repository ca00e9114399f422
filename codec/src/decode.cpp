#include <ringfeed/codec.hpp>

#include "assembly.hpp"
#include "item_reader.hpp"

namespace ringfeed {
namespace {

using detail::Bytes;
using detail::Item;
using detail::ItemKind;
using detail::Role;

Message dataset_of(std::span<const Item> items) {
  detail::StructureChecker structures;
  Message message;
  message.tensors.reserve(check_contents(items, structures));
  for (const Item& item : items) {
    switch (item.role) {
      case Role::name: message.name = detail::as_text(item.payload); break;
      case Role::structure: message.structure = detail::StructureAccess::view(item.payload); break;
      case Role::tensor:
        message.tensors.emplace_back(detail::Checked{}, item.dtype, item.shape, item.payload);
    }
  }
  return message;
}

std::vector<Item> read_items(Bytes message) {
  std::vector<Item> items;
  for (detail::ItemReader reader(message); !reader.done();) reader.next(items.emplace_back());
  return items;
}

}  // namespace

Message decode(Bytes message) {
  const std::vector<Item> items = read_items(message);
  const Item& first = items.front();
  if (is_slice(first.kind)) {
    refuse_item(first, "dataType", offsetof(detail::ItemInfo, kind),
                "this is part of a sliced dataset; give its messages to a Reassembler");
  }
  if (!is_marker(first.kind)) return dataset_of(items);

  Message marker;
  marker.kind = first.kind == ItemKind::end ? Message::Kind::end : Message::Kind::abnormal;
  marker.reason = detail::as_text(first.payload);
  return marker;
}

struct Reassembler::State : detail::Assembly {
  using Assembly::Assembly;
  bool goes_on = false;
};

Reassembler::Reassembler(std::size_t max_dataset) : state_(std::make_unique<State>(max_dataset)) {}
Reassembler::Reassembler(Reassembler&& other) noexcept = default;
Reassembler& Reassembler::operator=(Reassembler&& other) noexcept = default;
Reassembler::~Reassembler() = default;

std::optional<Message> Reassembler::add(Bytes message) {
  // It stays false if this call throws or completes the dataset, so that the next starts afresh.
  if (!std::exchange(state_->goes_on, false)) state_->reset();
  for (const Item& item : read_items(message)) {
    state_->check(item);
    if (state_->needs_item()) state_->add_item(item, {});
    state_->advance(item);
  }
  if (state_->state() == detail::Assembly::State::complete) return dataset_of(state_->items());
  state_->goes_on = true;
  return std::nullopt;
}

Message detail::decode_shared(Bytes message, std::vector<std::byte>& copies) {
  std::vector<Item> items = read_items(message);
  if (items[0].kind != ItemKind::whole) {
    refuse_item(items[0], "dataType", offsetof(ItemInfo, kind), "this is not a whole dataset");
  }
  std::size_t size = 0;
  for (const Item& item : items) size += item.dtype == DType::string ? item.payload.size() : 0;
  copies.resize(size);
  std::byte* next = copies.data();
  for (Item& item : items) {
    if (item.dtype != DType::string) continue;
    copy_bytes(next, item.payload);
    item.payload = {next, item.payload.size()};
    next += item.payload.size();
  }
  return dataset_of(items);
}

std::string detail::abort_reason(Bytes marker) {
  const std::vector<std::byte> copy(marker.begin(), marker.end());  // Out of the sender's reach.
  try {
    return std::string(decode(copy).reason);
  } catch (const FormatError& error) {
    return error.what();
  }
}

}  // namespace ringfeed
