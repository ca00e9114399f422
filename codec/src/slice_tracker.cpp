#include "slice_tracker.hpp"

#include "fail.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

bool ends_tensor(const Item& item) { return item.slice + 1 >= item.slices; }

}  // namespace

// A tensor's size counts in full at its first slice, before anything is allocated for it.
std::size_t SliceTracker::cost_of(const Item& item) const {
  if (item.dtype == DType::string) return item.payload.size();
  return inside_tensor() ? 0 : item.tensor_bytes;
}

std::size_t SliceTracker::check(const Item& item) const {
  if (!is_slice(item.kind)) {
    refuse_item(item, "dataType", offsetof(ItemInfo, kind), "a slice was expected");
  }
  if (item.slice != next_slice_) {
    refuse_item(item, "sliceId", offsetof(ItemInfo, slice),
                format("slice {} came where {} was expected", item.slice, next_slice_));
  }
  if (inside_tensor()) {
    if (item.slices != first_.slices) {
      refuse_item(item, "sliceNum", offsetof(ItemInfo, slices), "it changed between slices");
    }
    if (item.role != first_.role || item.dtype != first_.dtype || item.shape != first_.shape) {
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
  if (!inside_tensor() && items_ == max_items) {
    fail(Errc::too_large, "a sliced dataset has over {} items; stack some of them", max_items);
  }
  if (cost_of(item) > max_dataset_ - dataset_bytes_) {
    fail(Errc::too_large, "a sliced dataset is over the limit of {}; raise max_dataset",
         format_size(max_dataset_));
  }
  return filled_;
}

void SliceTracker::advance(const Item& item) {
  dataset_bytes_ += cost_of(item);
  if (!inside_tensor()) {
    first_ = item;
    ++items_;
  }
  next_slice_ = ends_tensor(item) ? 0 : next_slice_ + 1;
  filled_ = ends_tensor(item) ? 0 : filled_ + item.payload.size();
}

}  // namespace ringfeed::detail
