#pragma once

#include <ringfeed/dataset.hpp>

#include "copy.hpp"
#include "item_reader.hpp"

namespace ringfeed::detail {

/// Reads a message into the memory of the last dataset, when only its dtypes and shapes differ, as
/// with padded text. The name and the structure then need no copy and no check.
class Reshaper {
 public:
  /// Call for a dataset that was unpacked from a record with no blocks.
  static void measure(Dataset& dataset) noexcept {
    std::size_t room = 0;
    for (const Tensor& tensor : dataset) {
      // Either would lie outside the buffer that the others share.
      if (tensor.dtype() == DType::string || tensor.bytes().empty()) return;
      room += align_up(tensor.bytes().size(), payload_alignment);
    }
    dataset.room_ = room;
  }

  /// Returns the bytes of its tensors; or zero, having spoilt the dataset.
  [[gnu::noinline]] std::size_t read(Bytes message, Dataset& dataset) noexcept {
    try {
      return read_items(message, dataset);
    } catch (const std::exception&) {
      return 0;  // The plain path reports it.
    }
  }

 private:
  std::size_t read_items(Bytes message, Dataset& dataset) {
    Bytes name = as_bytes(dataset.name());
    Bytes structure = dataset.structure() ? dataset.structure()->encoded() : Bytes();
    auto tensor = dataset.tensors_.begin();
    MutableBytes room(tensor->owner_.bytes(), dataset.room_);
    std::size_t total = 0;
    for (ItemReader reader(message); !reader.done();) {
      reader.next(item_);
      if (item_.kind != ItemKind::whole) return 0;
      if (item_.role != Role::tensor) {
        const Bytes known = std::exchange(item_.role == Role::name ? name : structure, {});
        if (known.empty() || as_text(known) != as_text(item_.payload)) return 0;
        continue;
      }
      const std::size_t size = item_.tensor_bytes;
      if (tensor == dataset.tensors_.end() || size == 0 || size > room.size()) return 0;
      copy_small_out(room.data(), item_.payload);
      tensor->dtype_ = item_.dtype;
      std::ranges::copy(item_.shape, tensor->shape_.resize(item_.shape.size()));
      (tensor++)->bytes_ = room.first(size);
      room = room.subspan(align_up(size, payload_alignment));
      total += size;
    }
    return tensor == dataset.tensors_.end() && name.empty() && structure.empty() ? total : 0;
  }

  Item item_;
};

}  // namespace ringfeed::detail
