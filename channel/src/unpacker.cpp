#include "unpacker.hpp"

#include "dataset_writer.hpp"

namespace ringfeed::detail {

bool Unpacker::unpack(const FullEntry& record, Destination& destination) {
  Assembly& assembly = assemblies_[record.lane];
  if ((record.part & first_part) != 0) {
    assembly.reset();  // If one was under way, its sender gave up on it.
  } else if (assembly.state() == Assembly::State::idle) {
    return false;  // The rest of a dataset that was dropped.
  }

  if (assembly.state() != Assembly::State::complete) {
    read_items(record);
    if (items_.front().kind == ItemKind::whole) {
      build({items_.data(), count_}, record, nullptr, destination);
      return true;
    }
    add_slice(assembly, destination);
    if (assembly.state() != Assembly::State::complete) return false;
  }
  build(assembly.items(), record, &assembly, destination);
  return true;
}

void Unpacker::unpack_whole(const FullEntry& record, Destination& destination) {
  try {
    read_items(record);
    if (const Item& first = items_.front(); first.kind != ItemKind::whole) {
      refuse_item(first, "dataType", offsetof(ItemInfo, kind), "only a channel carries slices");
    }
    // Those that an entry has no more blocks for are lent from the record's.
    for (std::size_t nth = 0; nth < count_ && record.record_lease; ++nth) {
      if (blocks_[nth] == nullptr && items_[nth].tensor_bytes >= large_tensor)
        blocks_[nth] = &record.record_lease;
    }
    build({items_.data(), count_}, record, nullptr, destination);
  } catch (...) {
    destination.clear();
    throw;
  }
}

void Unpacker::count_dataset() noexcept {
  count(totals_.datasets, 1);
  count(totals_.payload_bytes, payload_bytes_);
  count(totals_.copied_bytes, copied_bytes_);
}

void Unpacker::read_items(const FullEntry& record) {
  auto block = record.blocks.begin();
  count_ = 0;
  for (ItemReader reader(record.bytes); !reader.done(); ++count_) {
    if (count_ == items_.size()) {
      blocks_.resize(count_ + 1);
      items_.emplace_back();
    }
    const bool detached = block != record.blocks.end() && block->label == count_;
    const Bytes payload = detached ? block->bytes() : Bytes();
    blocks_[count_] = detached ? &(block++)->lease : nullptr;
    reader.next(items_[count_], detached ? &payload : nullptr);
  }
  const Item& last = items_[count_ - 1];
  if (block != record.blocks.end()) {
    refuse_item(last, "cnt", offsetof(ItemInfo, count), "a block belongs to no item");
  }
  const bool ends_dataset = last.kind == ItemKind::whole || last.kind == ItemKind::last_slice;
  if (is_marker(last.kind) || ends_dataset != ((record.part & last_part) != 0) ||
      (last.kind == ItemKind::whole && record.part != only_part)) {
    refuse_item(last, "dataType", offsetof(ItemInfo, kind), "it does not suit its entry");
  }
}

// What can fail comes before the assembly advances, so that the record can be taken again.
void Unpacker::add_slice(Assembly& assembly, Destination& destination) {
  const Item& item = items_.front();
  const StorageRef* const block = blocks_.front();
  if (count_ != 1) {
    refuse_item(item, "cnt", offsetof(ItemInfo, count), "a lane carries one slice at a time");
  }
  const std::size_t offset = assembly.check(item);
  if (assembly.needs_item()) {
    destination.name_ = assembly.name();
    const bool direct = block != nullptr && item.tensor_bytes != 0;
    assembly.add_item(item, direct ? destination.allocate(item.tensor_bytes) : StorageRef());
  }
  if (assembly.last_buffer()) {
    if (block == nullptr)
      refuse_item(item, "dataLen", offsetof(ItemInfo, payload_bytes), "the slice has no block");
    destination.name_ = assembly.name();
    destination.write(assembly.last_buffer(), offset, item.payload, *block);
  }
  assembly.advance(item);
}

// The items are those of `assembly`, if there is one, or else of the record.
void Unpacker::build(std::span<Item> items, const FullEntry& record, const Assembly* assembly,
                     Destination& destination) {
  DatasetBase& dataset = *destination.dataset_;
  dataset.lane_ = record.lane;
  dataset.sequence_ = record.sequence;
  if (std::ranges::find(items, DType::string, &Item::dtype) != items.end())
    copy_text(items, dataset);
  destination.name_ = assembly != nullptr ? assembly->name() : dataset.name_;

  // A large tensor gets a buffer to itself, and the rest share one.
  const auto own_buffer = [&](const Item& item) {
    if (assembly != nullptr) return assembly->buffer(item.index);
    const StorageRef* const block = blocks_[item.index];
    return block != nullptr ? destination.place(item, *block, record.keepable) : StorageRef();
  };
  const ScopeExit let_go([&] { buffers_.clear(); });
  std::size_t packed = 0;
  std::size_t total = 0;
  for (const Item& item : items) {
    buffers_.push_back(item.tensor_bytes != 0 ? own_buffer(item) : StorageRef());
    if (!buffers_.back()) packed += align_up(item.tensor_bytes, destination.alignment_);
    total += item.tensor_bytes;
  }
  const Packing packing = destination.pack(packed, total + packed);

  std::size_t offset = 0;
  std::size_t copied = 0;
  for (const Item& item : items) {
    if (item.role != Role::tensor) continue;
    if (item.dtype == DType::string) {
      const StorageRef& text = dataset.text_;
      destination.add(item, text, static_cast<std::size_t>(item.payload.data() - text.bytes()));
      total += item.payload.size();
      copied += item.payload.size();
    } else if (StorageRef& own = buffers_[item.index]; own || item.tensor_bytes == 0) {
      destination.add(item, std::move(own), 0);
    } else {
      copy_small_out(packing.bytes() + offset, item.payload);
      destination.add(item, packing.buffer, offset);
      offset += align_up(item.tensor_bytes, destination.alignment_);
      copied += item.tensor_bytes;
    }
  }
  assert(offset == packed);
  if (packing.staging) destination.deliver_staged(packing, packed);
  payload_bytes_ = total;
  copied_bytes_ = copied;
}

// The name, the structure and strings stay on the host. They are checked once they are out of the
// sender's reach.
void Unpacker::copy_text(std::span<Item> items, DatasetBase& dataset) {
  const auto room_for = [](const Item& item) {
    return item.dtype == DType::string ? align_up(item.payload.size(), alignof(std::uint64_t)) : 0;
  };
  std::size_t size = 0;
  for (const Item& item : items) size += room_for(item);
  dataset.text_ = text_pool_.take(size);
  std::byte* place = dataset.text_.bytes();
  for (Item& item : items) {
    if (item.dtype != DType::string) continue;
    copy_bytes(place, item.payload);
    item.payload = {place, item.payload.size()};
    place += room_for(item);
    if (item.role == Role::name) dataset.name_ = as_text(item.payload);
    if (item.role == Role::structure) dataset.structure_ = StructureAccess::view(item.payload);
  }
  check_contents(items, structures_);
}

}  // namespace ringfeed::detail
