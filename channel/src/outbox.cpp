#include "outbox.hpp"

#include <algorithm>
#include <array>
#include <exception>
#include <functional>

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

Outbox::Outbox(std::string_view channel, const SenderOptions& options)
    : writer_(channel, options), exceptions_at_start_(std::uncaught_exceptions()) {
  blocks_.reserve(max_entry_blocks);
}

Outbox::~Outbox() {
  if (std::uncaught_exceptions() > exceptions_at_start_) {
    abort("an exception destroyed the sender");
  } else if (!finished_) {
    abort("the sender was destroyed before finish()");
  }
}

template <class T, class Described>
void Outbox::list_items(const Contents<T, Described>& dataset) {
  require_idle();
  if (!dataset.dict) {
    items_.start(dataset.list.tensors.size(), dataset.list.name, dataset.list.structure);
    for (const T& tensor : dataset.list.tensors) add_item(tensor);
    return;
  }
  items_.start(dataset.dict->size(), {}, encode_keys(*dataset.dict));
  for (const Named<T>& pair : *dataset.dict) add_item(pair.tensor);
}

template <class T>
Bytes Outbox::encode_keys(std::span<const Named<T>> dict) {
  keys_.clear();
  keys_.dict(dict.size());
  std::size_t index = 0;
  for (const Named<T>& pair : dict) keys_.text(pair.key).tensor(index++);
  return keys_.encoded();
}

// Decides which tensors get blocks, and says whether the dataset fits in one entry.
bool Outbox::plan_entry(std::span<const Draft* const> spent) {
  const std::size_t limit = entry_limit(writer_.geometry());
  const std::span<OutgoingItem> items = items_.all();
  std::size_t total = 0;
  std::size_t cost = 0;
  blocks_.clear();
  for (std::uint32_t index = 0; index < items.size(); ++index) {
    OutgoingItem& item = items[index];
    total += item.payload_bytes;
    if (total > limit) return false;
    // One block is left for the record.
    item.detached = wants_block(item) && blocks_.size() + 1 < max_entry_blocks;
    if (item.detached) {
      blocks_.push_back({draft_for(item, spent), index, item.payload_bytes});
      if (blocks_.back().index == no_block) cost += writer_.block_cost(item.payload_bytes);
    }
  }
  record_bytes_ = message_bytes(items, Layout::aligned);
  cost += writer_.record_cost(record_bytes_);
  return cost == 0 || cost <= writer_.entry_room();
}

std::uint32_t Outbox::draft_for(const OutgoingItem& item,
                                std::span<const Draft* const> spent) const {
  for (const Draft* draft : spent) {
    const auto takes_it = [&](const BlockRef& ref) { return ref.index == draft->index; };
    if (draft->data() == item.payload && std::none_of(blocks_.begin(), blocks_.end(), takes_it)) {
      return draft->index;
    }
  }
  return no_block;
}

// Reserves what has been planned, writes the headers, and calls `fill(item, place)` for each item.
template <class Fill>
bool Outbox::reserve_entry(std::span<const OutgoingItem> items, Part part, Deadline& deadline,
                           Fill fill) {
  std::byte* const record = blocks_.empty() && part == only_part
                                ? writer_.reserve(record_bytes_, deadline)
                                : writer_.reserve(record_bytes_, blocks_, part, deadline);
  if (record == nullptr) return false;
  reserved_at_ = trace::begin();
  std::size_t block = 0;
  write_items(items, Layout::aligned, record, [&](const OutgoingItem& item, std::byte* place) {
    fill(item, item.detached ? writer_.block(block++)->data() : place);
  });
  return true;
}

inline void Outbox::commit_entry(const char* span, Part part) {
  writer_.commit();
  if ((part & last_part) != 0) finished_ = false;
  trace::end(span, reserved_at_);
}

// Returns nothing unless the dataset fits the stencil.
template <class Range, class TensorOf>
std::optional<Status> Outbox::send_again(std::string_view name, Bytes structure, const Range& all,
                                         TensorOf tensor_of, Deadline& deadline) {
  if (reserving_ || !stencil_.fits(name, structure, all, tensor_of)) return std::nullopt;
  const std::size_t cost = writer_.record_cost(stencil_.message_bytes());
  if (cost != 0 && cost > writer_.entry_room()) return std::nullopt;
  std::byte* const record = writer_.reserve(stencil_.message_bytes(), deadline);
  if (record == nullptr) return Status::full;
  reserved_at_ = trace::begin();
  stencil_.write(record, all, tensor_of);
  commit_entry("copy in");
  return Status::ok;
}

Status Outbox::send(const ViewContents& dataset, Deadline& deadline,
                    std::span<const Draft* const> spent) {
  const DatasetView& list = dataset.list;
  const std::optional<Status> repeated =
      dataset.dict ? send_again({}, encode_keys(*dataset.dict), *dataset.dict,
                                std::mem_fn(&Named<TensorView>::tensor), deadline)
                   : send_again(list.name, list.structure, list.tensors, std::identity(), deadline);
  if (repeated) return *repeated;

  list_items(dataset);
  if (!plan_entry(spent)) return send_sliced(deadline);
  if (blocks_.empty() && stencil_.is_worth_cutting(record_bytes_)) stencil_.cut(items_.all());
  const auto copy_unless_there = [](const OutgoingItem& item, std::byte* place) {
    if (place != item.payload) copy_across(place, item.bytes());
  };
  if (!reserve_entry(items_.all(), only_part, deadline, copy_unless_there)) return Status::full;
  commit_entry("copy in");
  return Status::ok;
}

Status Outbox::send(const ViewContents& dataset, Deadline& deadline, PayloadSource& source) {
  list_items(dataset);
  // Pieces come in order, whether they are whole tensors or slices.
  std::size_t tensor = 0;
  std::size_t offset = 0;
  std::size_t blocks = 0;
  const auto fetch = [&](const OutgoingItem& piece, std::byte* place) {
    const auto* const block = piece.detached ? &writer_.block(blocks++ % blocks_.size()) : nullptr;
    if (piece.role != Role::tensor) return copy_payload(piece, place);
    if (piece.payload_bytes != 0) source.fetch(tensor, offset, {place, piece.payload_bytes}, block);
    const bool is_last = piece.slice + 1 >= piece.slices;
    offset = is_last ? 0 : offset + piece.payload_bytes;
    tensor += is_last ? 1 : 0;
  };
  const ScopeExit unless_committed([&] { writer_.discard(); });
  if (!plan_entry()) return send_sliced(deadline, fetch);
  if (!reserve_entry(items_.all(), only_part, deadline, fetch)) return Status::full;
  commit_entry("copy in");
  return Status::ok;
}

void Outbox::check_sliceable(const Deadline& deadline) {
  const Geometry& geometry = writer_.geometry();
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

Status Outbox::send_sliced(Deadline& deadline) {
  return send_sliced(deadline, [](const OutgoingItem& piece, std::byte* place) {
    copy_across(place, piece.bytes());
  });
}

template <class Fill>
Status Outbox::send_sliced(Deadline& deadline, Fill fill) {
  check_sliceable(deadline);
  // Several slices fit in the lane at once, unless a tensor would need too many that small.
  const std::size_t limit = entry_limit(writer_.geometry());
  std::size_t slice_bytes = std::min(usual_slice, std::bit_floor(limit / 4));
  for (const OutgoingItem& item : items_.all()) {
    while (item.payload_bytes > slice_bytes * max_slices && slice_bytes * 4 <= limit)
      slice_bytes *= 2;
  }

  Slicer slicer(items_.all(), slice_bytes);
  for (Part position = first_part; !slicer.done(); position = middle_part) {
    OutgoingItem piece = slicer.next();
    piece.detached = piece.slices != 0 || wants_block(piece);
    blocks_.assign(piece.detached ? 1 : 0, {no_block, 0, piece.payload_bytes});
    record_bytes_ = message_bytes({&piece, 1}, Layout::aligned);
    const auto part = static_cast<Part>(position | (slicer.done() ? last_part : middle_part));
    if (!reserve_entry({&piece, 1}, part, deadline, fill)) return Status::full;
    commit_entry("copy in", part);
  }
  return Status::ok;
}

Status Outbox::reserve(const SpecContents& dataset, Deadline& deadline) {
  list_items(dataset);
  reserved_.clear();
  reserved_structure_.clear();
  const auto keep = [&](const OutgoingItem& item, std::byte* place) { add_reserved(item, place); };
  try {
    if (!plan_entry()) {
      writer_.check_peers();
      check_sliceable(deadline);
      stage();
    } else if (!reserve_entry(items_.all(), only_part, deadline, keep)) {
      return Status::full;
    }
  } catch (...) {
    discard();
    throw;
  }
  reserving_ = true;
  return Status::ok;
}

void Outbox::add_reserved(const OutgoingItem& item, std::byte* place) {
  if (item.role == Role::tensor) {
    reserved_.emplace_back(Checked{}, item.dtype, Shape(item.dims),
                           MutableBytes(place, item.payload_bytes));
    return;
  }
  copy_payload(item, place);
  if (item.role == Role::structure) reserved_structure_.assign(place, place + item.payload_bytes);
}

// Moves the items into private memory, so that none points at the caller's arguments any more.
void Outbox::stage() {
  std::size_t size = 0;
  for (const OutgoingItem& item : items_.all())
    size += align_up(item.payload_bytes, payload_alignment);
  if (!staging_pool_) staging_pool_.emplace(heap_allocator(), BufferPool::Idle::freed);
  staging_pool_->expect(2 * size);
  staging_ = staging_pool_->take(size);
  reserved_.reserve(items_.all().size());

  std::byte* place = staging_.bytes();
  for (OutgoingItem& item : items_.all()) {
    add_reserved(item, place);
    if (item.role == Role::tensor) item.dims = reserved_.back().shape();
    item.payload = place;
    place += align_up(item.payload_bytes, payload_alignment);
  }
}

std::optional<Structure> Outbox::reserved_structure() const {
  if (reserved_structure_.empty()) return std::nullopt;
  return StructureAccess::view(reserved_structure_);
}

Status Outbox::commit(Deadline& deadline) {
  if (!farewell_.empty())
    fail(Errc::invalid_argument, "the sender has aborted; discard the reservation");
  if (staging_) {
    if (send_sliced(deadline) == Status::full) return Status::full;
    staging_ = {};
  } else {
    writer_.check_peers();  // The filling may have taken long.
    commit_entry("fill");
  }
  reserving_ = false;
  return Status::ok;
}

void Outbox::discard() noexcept {
  writer_.discard();
  staging_ = {};
  reserving_ = false;
  if (!farewell_.empty()) leave();
}

Status Outbox::finish(Deadline& deadline) {
  require_idle();
  std::array<std::byte, LaneWriter::max_marker_bytes> marker{};
  try {
    if (!writer_.mark(write_marker(ItemKind::end, {}, marker), deadline)) return Status::full;
  } catch (const ReceiverGone&) {
    // A receiver that took all it was sent need not stay for the end.
    if (!writer_.closed_after_all_read()) throw;
  }
  finished_ = true;
  return Status::ok;
}

void Outbox::abort(std::string_view reason) noexcept {
  if (!farewell_.empty()) return;
  reason = truncate_utf8(reason, farewell_room_.size() - sizeof(ItemInfo));
  farewell_ = write_marker(ItemKind::abnormal, reason, farewell_room_);
  // Reserved memory may still be written, so the lane cannot go to a successor yet.
  if (!reserving_) leave();
}

std::vector<ReceiverStatus> Outbox::receivers() const {
  using State = ReceiverStatus::State;
  std::vector<ReceiverStatus> seats(writer_.geometry().seats, {.state = State::closed});
  const Header& header = writer_.segment().header();
  const ByteLocks visitor(writer_.segment().file());
  for (std::uint32_t seat = 0; seat < seats.size(); ++seat) {
    // A receiver locks before it says that it is there, and says that it has closed before it
    // unlocks.
    const bool taken = (header.flags().taken >> seat & 1U) != 0;
    const bool locked = visitor.held_by_another(open_seat_byte(seat));
    const bool closed = (header.flags().closed >> seat & 1U) != 0;
    if (!closed)
      seats[seat].state = !taken ? State::awaited : locked ? State::reading : State::died;
    seats[seat].pid =
        static_cast<int>(header.seats[seat].party.pid.load(std::memory_order_relaxed));
  }
  return seats;
}

void Outbox::leave() noexcept {
  // A sender that gives up because the channel was stopped has not failed.
  writer_.close(writer_.channel_stopped() ? Bytes() : farewell_);
}

void Outbox::require_idle() const {
  if (reserving_) fail(Errc::invalid_argument, "a reservation is open; commit or discard it first");
}

}  // namespace ringfeed::detail
