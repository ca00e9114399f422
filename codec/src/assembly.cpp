#include "assembly.hpp"

#include "fail.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

bool ends_tensor(const Item& item) { return item.slice + 1 >= item.slices; }

}  // namespace

// A tensor's size counts in full at its first slice, before anything is allocated for it.
std::size_t Assembly::cost_of(const Item& item) const {
  if (item.dtype == DType::string) return item.payload.size();
  return inside_tensor() ? 0 : item.tensor_bytes;
}

std::size_t Assembly::check(const Item& item) const {
  if (!is_slice(item.kind)) {
    refuse_item(item, "dataType", offsetof(ItemInfo, kind), "a slice was expected");
  }
  if (item.slice != next_slice_) {
    refuse_item(item, "sliceId", offsetof(ItemInfo, slice),
                format("slice {} came where {} was expected", item.slice, next_slice_));
  }
  if (inside_tensor()) {
    const Item& first = pieces_.back().first_slice;
    if (item.slices != first.slices) {
      refuse_item(item, "sliceNum", offsetof(ItemInfo, slices), "it changed between slices");
    }
    if (item.role != first.role || item.dtype != first.dtype || item.shape != first.shape) {
      refuse_item(item, "dims", sizeof(ItemInfo), "they or the dtype changed between slices");
    }
  }
  if (item.kind == ItemKind::last_slice && !ends_tensor(item)) {
    refuse_item(item, "dataType", offsetof(ItemInfo, kind), "the dataset ends inside a tensor");
  }
  const std::size_t filled = filled_ + item.payload.size();
  if (item.dtype != DType::string &&
      (ends_tensor(item) ? filled != item.tensor_bytes : filled > item.tensor_bytes)) {
    refuse_item(
        item, "dataLen", offsetof(ItemInfo, payload_bytes),
        format("the slices come to {} bytes, in a tensor of {}", filled, item.tensor_bytes));
  }
  if (!inside_tensor() && items_begun_ == max_items) {
    fail(Errc::too_large, "a sliced dataset has over {} items; stack some of them", max_items);
  }
  if (cost_of(item) > max_dataset_ - dataset_bytes_) {
    fail(Errc::too_large, "a sliced dataset is over the limit of {}; raise max_dataset",
         format_size(max_dataset_));
  }
  return filled_;
}

void Assembly::add_item(const Item& first_slice, StorageRef buffer) {
  gathered_.resize(align_up(gathered_.size(), alignof(std::max_align_t)));
  pieces_.push_back({first_slice, std::move(buffer), gathered_.size(), 0});
}

void Assembly::advance(const Item& item) {
  if (!last_buffer()) {
    gathered_.insert(gathered_.end(), item.payload.begin(), item.payload.end());
    pieces_.back().gathered_bytes += item.payload.size();
  }
  dataset_bytes_ += cost_of(item);
  items_begun_ = pieces_.size();
  next_slice_ = ends_tensor(item) ? 0 : next_slice_ + 1;
  filled_ = ends_tensor(item) ? 0 : filled_ + item.payload.size();
  state_ = item.kind == ItemKind::last_slice ? State::complete : State::under_way;
}

std::span<Item> Assembly::items() {
  items_.clear();
  for (const Piece& piece : pieces_) {
    Item& item = items_.emplace_back(piece.first_slice);
    item.index = static_cast<std::uint32_t>(items_.size() - 1);
    item.payload = Bytes(gathered_).subspan(piece.gathered_at, piece.gathered_bytes);
  }
  return items_;
}

void Assembly::start_again() noexcept {
  state_ = State::idle;
  dataset_bytes_ = items_begun_ = next_slice_ = filled_ = 0;
  pieces_.clear();
  gathered_.clear();
  if (gathered_.capacity() > 16 * mib) gathered_ = std::vector<std::byte>();
}

}  // namespace ringfeed::detail
