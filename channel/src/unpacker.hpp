#pragma once

#include <functional>
#include <span>

#include <ringfeed/dataset.hpp>

#include "buffer_pool.hpp"
#include "copy.hpp"
#include "entry_items.hpp"
#include "fail.hpp"
#include "inbox.hpp"

namespace ringfeed::detail {

/// One buffer for all the small tensors of a dataset, and the host memory to write them in.
struct Packing {
  StorageRef buffer;
  StorageRef staging;  // Empty if `buffer` is on the host.

  std::byte* bytes() const { return staging ? staging.bytes() : buffer.bytes(); }
};

enum class Taken { slice, dataset, nothing };

/// Makes datasets out of records. The Destination says where the tensors go:
///
///   Tensor, alignment                    what a dataset holds, and how packed ones are spaced
///   place(item, block, keepable)         the buffer for a tensor that is whole in a block
///   allocate(size), write(to, offset, bytes, block)       for one that comes in slices
///   pack(size), deliver(packing, size)   for the small ones
///   add(tensors, item, buffer, offset), add_strings(tensors, item, buffer)
///   expect(size)                         the size of a dataset, for its pools
template <class Destination>
class Unpacker {
 public:
  using Result = BasicDataset<typename Destination::Tensor>;
  using Filter = std::function<bool(const Result&)>;

  Unpacker(Inbox& inbox, Destination& destination)
      : inbox_(inbox),
        seat_(inbox.reader().seat()),
        destination_(destination),
        text_pool_(heap_allocator(), BufferPool::Idle::freed) {}

  /// Takes the record that the inbox has just given. A bad one is dropped. After any other error,
  /// or if it completes a dataset that is not `wanted`, it is still there, to be taken again.
  Taken take(const FullEntry& record, Result& dataset, const Filter* wanted = nullptr) {
    try {
      const bool complete = unpack(record, dataset);
      if (complete && wanted != nullptr && !(*wanted)(dataset)) {
        dataset.clear();
        return Taken::nothing;
      }
      inbox_.pop(record);
      if (!complete) return Taken::slice;
      count(seat_.datasets, 1);
      count(seat_.payload_bytes, payload_bytes_);
      count(seat_.copied_bytes, copied_bytes_);
      return Taken::dataset;
    } catch (const std::exception& exception) {
      dataset.clear();
      const auto* const error = dynamic_cast<const Error*>(&exception);
      if (error == nullptr ||
          (error->code() != Errc::malformed_message && error->code() != Errc::too_large)) {
        inbox_.reader().pass();
        throw;
      }
      const std::string where = format("dataset {} of lane {} was dropped; look at its sender",
                                       record.sequence, record.lane);
      inbox_.assembly(record.lane).reset();
      inbox_.pop(record);
      fail(error->code(), "{} ({})", error->what(), where);
    }
  }

 private:
  bool unpack(const FullEntry& record, Result& dataset) {
    Assembly& assembly = inbox_.assembly(record.lane);
    if ((record.part & first_part) != 0) {
      assembly.reset();  // If one was under way, its sender gave up on it.
    } else if (assembly.state() == Assembly::State::idle) {
      return false;  // The rest of a dataset that was dropped.
    }

    if (assembly.state() != Assembly::State::complete) {
      incoming_.read(record);
      if (incoming_.all().front().kind == ItemKind::whole) {
        build(incoming_.all(), record, dataset, [&](const Item& item) {
          const StorageRef* const block = incoming_.block_of(item.index);
          return block != nullptr ? destination_.place(item, *block, record.keepable)
                                  : StorageRef();
        });
        return true;
      }
      add_slice(assembly);
      if (assembly.state() != Assembly::State::complete) return false;
    }
    build(assembly.items(), record, dataset,
          [&](const Item& item) { return assembly.buffer(item.index); });
    return true;
  }

  // What can fail comes before the assembly advances, so that the record can be taken again.
  void add_slice(Assembly& assembly) {
    const Item& item = incoming_.all().front();
    const StorageRef* const block = incoming_.block_of(0);
    if (incoming_.all().size() != 1) {
      refuse_item(item, "cnt", offsetof(ItemInfo, count), "a lane carries one slice at a time");
    }
    const std::size_t offset = assembly.tracker().check(item);
    if (assembly.needs_item(item)) {
      const bool direct = block != nullptr && item.tensor_bytes != 0;
      assembly.add_item(item, direct ? destination_.allocate(item.tensor_bytes) : StorageRef());
    }
    if (!assembly.last_buffer()) {
      assembly.gather(item.payload);
    } else if (block != nullptr) {
      destination_.write(assembly.last_buffer(), offset, item.payload, *block);
    } else {
      refuse_item(item, "dataLen", offsetof(ItemInfo, payload_bytes), "the slice has no block");
    }
    assembly.advance(item);
  }

  /// `own_buffer(item)` gives the buffer of a tensor that has one to itself, or nothing.
  template <class OwnBuffer>
  void build(std::span<Item> items, const FullEntry& record, Result& dataset,
             OwnBuffer own_buffer) {
    const ScopeExit let_go([&] { buffers_.clear(); });
    std::size_t text_size = 0;
    bool has_text = false;
    for (const Item& item : items) {
      if (item.dtype != DType::string) continue;
      has_text = true;
      text_size += align_up(item.payload.size(), alignof(std::uint64_t));
    }
    if (has_text) copy_text(items, text_size, dataset);

    std::size_t packed_size = 0;
    std::size_t total = 0;
    for (const Item& item : items) {
      const bool has_numbers = item.tensor_bytes != 0;
      buffers_.push_back(has_numbers ? own_buffer(item) : StorageRef());
      if (!buffers_.back()) packed_size += align_up(item.tensor_bytes, Destination::alignment);
      total += item.tensor_bytes;
    }
    destination_.expect(total + packed_size);
    const Packing packing = packed_size != 0 ? destination_.pack(packed_size) : Packing();

    std::size_t offset = 0;
    std::size_t copied = 0;
    for (const Item& item : items) {
      if (item.role != Role::tensor) continue;
      if (item.dtype == DType::string) {
        destination_.add_strings(dataset.tensors_, item, dataset.text_);
        total += item.payload.size();
        copied += item.payload.size();
      } else if (StorageRef& own = buffers_[item.index]) {
        destination_.add(dataset.tensors_, item, std::move(own), 0);
      } else if (item.tensor_bytes == 0) {
        destination_.add(dataset.tensors_, item, StorageRef(), 0);
      } else {
        copy_small_out(packing.bytes() + offset, item.payload);
        destination_.add(dataset.tensors_, item, packing.buffer, offset);
        offset += align_up(item.tensor_bytes, Destination::alignment);
        copied += item.tensor_bytes;
      }
    }
    if (packed_size != 0) destination_.deliver(packing, packed_size);

    dataset.lane_ = record.lane;
    dataset.sequence_ = record.sequence;
    payload_bytes_ = total;
    copied_bytes_ = copied;
  }

  // The name, the structure and strings stay on the host. They are checked once they are out of
  // the sender's reach.
  void copy_text(std::span<Item> items, std::size_t size, Result& dataset) {
    dataset.text_ = text_pool_.take(size);
    std::byte* place = dataset.text_.bytes();
    for (Item& item : items) {
      if (item.dtype != DType::string) continue;
      copy_bytes(place, item.payload);
      item.payload = {place, item.payload.size()};
      place += align_up(item.payload.size(), alignof(std::uint64_t));
      if (item.role == Role::name) dataset.name_ = as_text(item.payload);
      if (item.role == Role::structure) dataset.structure_ = StructureAccess::view(item.payload);
    }
    check_contents(items, structures_);
  }

  Inbox& inbox_;
  Seat& seat_;
  Destination& destination_;
  BufferPool text_pool_;
  StructureChecker structures_;
  EntryItems incoming_;
  std::vector<StorageRef> buffers_;
  // Of the last dataset that was built.
  std::size_t payload_bytes_ = 0;
  std::size_t copied_bytes_ = 0;
};

}  // namespace ringfeed::detail
