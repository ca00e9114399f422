#include "entry_writer.hpp"

#include "fail.hpp"
#include "text.hpp"
#include "trace.hpp"

namespace ringfeed::detail {
namespace {

// Large enough for a GPU to copy at full speed.
constexpr std::size_t usual_slice = 4 * mib;

bool wants_block(const OutgoingItem& item) {
  // Strings hold offsets, which the receiver must copy out before it checks them.
  return item.payload_bytes >= large_tensor && item.dtype != DType::string;
}

}  // namespace

bool EntryWriter::plan() {
  const std::size_t limit = lane_.most_bytes();
  const std::span<OutgoingItem> items = items_.all();
  std::size_t total = 0;
  std::size_t cost = 0;
  blocks_.clear();
  for (std::uint32_t index = 0; index < items.size(); ++index) {
    OutgoingItem& item = items[index];
    total += item.payload_bytes;
    if (total > limit) return false;
    // One block is left for the record.
    item.detached = wants_block(item) && blocks_.size() + 1 < lane_.most_blocks();
    if (!item.detached) continue;
    // A spent draft goes with the first tensor that starts it, and any other is copied.
    std::uint32_t block = drafts_.block_at(item.payload).value_or(no_block);
    if (block != no_block && std::ranges::count(blocks_, block, &BlockRef::index) != 0)
      block = no_block;
    if (block == no_block) cost += lane_.block_cost(item.payload_bytes);
    blocks_.push_back({block, index, item.payload_bytes});
  }
  record_bytes_ = message_bytes(items, Layout::aligned);
  cost += lane_.record_cost(record_bytes_);
  return cost == 0 || cost <= lane_.entry_room();
}

// Reserves what has been planned, writes the headers, and calls `fill(item, place, block)` for
// each.
template <class Fill>
bool EntryWriter::open_entry(std::span<const OutgoingItem> items, Part part, Deadline& deadline,
                             Fill fill) {
  std::byte* const record = blocks_.empty() && part == only_part
                                ? lane_.reserve(record_bytes_, deadline)
                                : lane_.reserve(record_bytes_, blocks_, part, deadline);
  if (record == nullptr) return false;
  reserved_at_ = trace::begin();
  std::size_t nth = 0;
  write_items(items, Layout::aligned, record, [&](const OutgoingItem& item, std::byte* place) {
    const std::shared_ptr<Mapping>* const block = item.detached ? &lane_.block(nth++) : nullptr;
    fill(item, block != nullptr ? (*block)->data() : place, block);
  });
  return true;
}

bool EntryWriter::reserve(Deadline& deadline,
                          const std::function<void(const OutgoingItem&, std::byte*)>& fill) {
  return open_entry(items_.all(), only_part, deadline,
                    [&](const OutgoingItem& item, std::byte* at, auto) { fill(item, at); });
}

void EntryWriter::commit(const char* trace_name) {
  lane_.commit();
  trace::end(trace_name, reserved_at_);
}

void EntryWriter::copy_in(std::byte* place, Bytes bytes) const noexcept {
  // A frame would be late each time that a slower method was tried.
  if (lane_.geometry().pattern == Pattern::stream)
    return copy_by(CopyMethod::prefetching, place, bytes);
  copy_across(place, bytes);
}

bool EntryWriter::send_entry(std::span<const OutgoingItem> items, Part part, Deadline& deadline,
                             PayloadSource* source, Progress& progress) {
  const auto fill = [&](const OutgoingItem& item, std::byte* place, const auto* block) {
    if (source == nullptr || item.role != Role::tensor) {
      if (place != item.payload) copy_in(place, item.bytes());  // A draft is there already.
      return;
    }
    if (item.payload_bytes != 0)
      source->fetch(progress.tensor, progress.offset, {place, item.payload_bytes}, block);
    progress.offset += item.payload_bytes;
    if (item.slice + 1 >= item.slices) progress = {progress.tensor + 1, 0};
  };
  try {
    if (!open_entry(items, part, deadline, fill)) return false;
  } catch (...) {
    lane_.discard();
    throw;
  }
  commit("copy in");
  return true;
}

Status EntryWriter::send_whole(Deadline& deadline, PayloadSource* source) {
  Progress progress;
  return send_entry(items_.all(), only_part, deadline, source, progress) ? Status::ok
                                                                         : Status::full;
}

void EntryWriter::check_sliceable(const Deadline& deadline) {
  const Geometry& geometry = lane_.geometry();
  if (geometry.pattern == Pattern::queue) {
    fail(Errc::too_large, "an item is over the queue's capacity, {}; raise that",
         format_size(lane_.most_bytes()));
  }
  if (geometry.pattern == Pattern::stream) {
    fail(Errc::too_large,
         "a frame is over this stream's limit of {}; lower its keep, borrow or max_subscribers",
         format_size(lane_.most_bytes()));
  }
  std::size_t total = 0;
  for (const OutgoingItem& item : items_.all()) {
    if (item.payload_bytes > geometry.max_dataset - total) {
      fail(Errc::too_large, "a dataset is over the limit of {}; raise the receiver's max_dataset",
           format_size(geometry.max_dataset));
    }
    total += item.payload_bytes;
  }
  if (!deadline.may_wait()) {
    fail(Errc::too_large,
         "a dataset of {} must be sliced to pass a lane of {}, and that takes waiting; give a "
         "timeout or raise the capacity",
         format_size(total), format_size(geometry.capacity));
  }
}

Status EntryWriter::send_in_slices(Deadline& deadline, PayloadSource* source) {
  check_sliceable(deadline);
  // Several slices fit in the lane at once, unless a tensor would need too many that small.
  const std::size_t limit = entry_limit(lane_.geometry());
  std::size_t slice_bytes = std::min(usual_slice, std::bit_floor(limit / 4));
  for (const OutgoingItem& item : items_.all()) {
    while (item.payload_bytes > slice_bytes * max_slices && slice_bytes * 4 <= limit)
      slice_bytes *= 2;
  }

  Progress progress;
  Slicer slicer(items_.all(), slice_bytes);
  for (Part position = first_part; !slicer.done(); position = middle_part) {
    OutgoingItem piece = slicer.next();
    piece.detached = piece.slices != 0 || wants_block(piece);
    blocks_.assign(piece.detached ? 1 : 0, {no_block, 0, piece.payload_bytes});
    record_bytes_ = message_bytes({&piece, 1}, Layout::aligned);
    const auto part = static_cast<Part>(position | (slicer.done() ? last_part : middle_part));
    if (!send_entry({&piece, 1}, part, deadline, source, progress)) return Status::full;
  }
  return Status::ok;
}

}  // namespace ringfeed::detail
