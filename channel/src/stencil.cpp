#include "stencil.hpp"

namespace ringfeed::detail {

void Stencil::cut(std::span<const OutgoingItem> items) {
  holes_.clear();
  const auto is_unsuited = [](const OutgoingItem& item) {
    return item.detached ||
           (item.role == Role::tensor && (item.dtype == DType::string || item.payload_bytes == 0));
  };
  message_bytes_ = detail::message_bytes(items, Layout::aligned);
  if (message_bytes_ > 64 * kib + items.size() * 2 * kib || std::ranges::any_of(items, is_unsuited))
    return;

  // All that can fail comes before the first hole.
  std::size_t dims = 0;
  for (const OutgoingItem& item : items) dims += item.dims.size();
  fixed_.resize(message_bytes_);
  holes_.reserve(items.size());
  dims_.clear();
  dims_.reserve(dims);

  // The message is written whole, and closed up behind the writing.
  std::byte* kept = fixed_.data();
  const std::byte* after_hole = kept;
  name_ = structure_ = {};
  write_items(items, Layout::aligned, kept, [&](const OutgoingItem& item, std::byte* place) {
    if (item.role != Role::tensor) {
      copy_payload(item, place);
      (item.role == Role::name ? name_ : structure_) = {place, item.payload_bytes};
      return;
    }
    const auto fixed_before = static_cast<std::size_t>(place - after_hole);
    std::memmove(kept, after_hole, fixed_before);
    kept += fixed_before;
    after_hole = place + item.payload_bytes;
    holes_.push_back(
        {fixed_before, item.payload_bytes, item.dtype, item.dims.size(), dims_.size()});
    dims_.insert(dims_.end(), item.dims.begin(), item.dims.end());
  });
  fixed_.resize(static_cast<std::size_t>(kept - fixed_.data()));
}

}  // namespace ringfeed::detail
