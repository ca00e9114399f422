#include "takeover.hpp"

#include "fail.hpp"

namespace ringfeed::detail {
namespace {

// Senders may come and go without end while an application waits on fileno(). Holding back more of
// their entries than this could fill the lane.
constexpr std::uint8_t most_events_held = 8;
constexpr std::size_t most_blocks_held = 1024;

}  // namespace

Takeover::Takeover(SeatReader& seat, const Epochs& epochs)
    : seat_(seat),
      epochs_(epochs),
      is_possible_(seat.keeps_bookmarks()),
      may_have_lost_some_(is_possible_ && !seat.inherited().empty()),
      may_lack_first_slice_(is_possible_ ? seat.inherited().size() : 0, 1) {
  if (!is_possible_) return;
  lanes_.resize(epochs.lanes());
  held_.reserve(lanes_.size());
  blocks_.reserve(most_blocks_held);
  passing_.reserve(max_entry_blocks);
}

// Only if it is all in the lane, and can stay there without ever stalling its sender.
bool Takeover::keep_for_repeat(const FullEntry& record) noexcept {
  const Geometry& geometry = seat_.geometry();
  Held& held = lanes_[record.lane];
  const std::size_t blocks = record.blocks.size() + (record.record_lease ? 1 : 0);
  held.ring_bytes += footprint(record.record_lease ? 0 : record.bytes.size(), blocks + 1);
  ++held.entries;
  const bool is_roomy = geometry.ring_bytes >= 64 * kib;
  const bool fits_ring = held.ring_bytes <= (is_roomy ? geometry.ring_bytes / 4 : 2 * kib) ||
                         (is_roomy && held.entries == 1);
  if (record.part != only_part || !fits_ring || held.entries > geometry.slots / 8 ||
      (blocks != 0 && (!record.keepable || blocks_.size() + blocks > most_blocks_held))) {
    return false;
  }
  for (const EntryBlock& block : record.blocks) blocks_.push_back({record.lane, block.lease});
  if (record.record_lease) blocks_.push_back({record.lane, record.record_lease});
  return true;
}

[[gnu::flatten]] void Takeover::pop_and_hold(const FullEntry& record) noexcept {
  const std::uint32_t lane = record.lane;
  if ((record.part & last_part) != 0) {
    hold(lane);
    if (!lanes_[lane].first_dataset) lanes_[lane].first_dataset = record.sequence;
  }
  if (keep_for_repeat(record)) return seat_.pop();
  // Its blocks go back only once the bookmark has passed it.
  passing_.assign(record.blocks.begin(), record.blocks.end());
  const StorageRef record_block = record.record_lease;
  seat_.pop();
  save_unused(lane);
  passing_.clear();
}

void Takeover::pass_event(std::uint32_t lane) noexcept {
  if (!is_possible_) return;
  Held& held = lanes_[lane];
  if (held.listed && held.events < most_events_held) {
    ++held.events;
  } else {
    save_unused(lane);
  }
}

void Takeover::hold(std::uint32_t lane) noexcept {
  if (is_possible_ && seat_.lane(lane) != nullptr && !std::exchange(lanes_[lane].listed, true)) {
    held_.push_back(lane);
  }
}

void Takeover::hold_end_of_epoch() noexcept {
  // The poll thread can come upon one empty epoch after another, and the lanes cannot hold them
  // all.
  if (holds_end_of_epoch_) settle();
  for (std::uint32_t lane = 0; lane < lanes_.size(); ++lane) hold(lane);
  holds_end_of_epoch_ = !held_.empty();
}

void Takeover::report_lost(std::uint32_t only) {
  for (std::uint32_t lane = 0; lane < lanes_.size(); ++lane) {
    if ((only != any_lane && only != lane) || seat_.lane(lane) == nullptr) continue;
    const std::optional<std::uint64_t> first = seat_.lane(lane)->first_lost();
    if (!first || *first + lanes_[lane].reported_lost >= seat_.inherited()[lane].records) continue;
    hold(lane);
    fail_lost(lane, *first + lanes_[lane].reported_lost++);
  }
  may_have_lost_some_ = only != any_lane;
}

void Takeover::fail_lost(std::uint32_t lane, std::uint64_t sequence) const {
  throw DatasetLost(format("dataset {} of lane {} of {} was consumed by a receiver that died; send "
                           "it again if that one had not used it",
                           sequence, lane, seat_.label()),
                    lane, sequence);
}

[[gnu::flatten]] void Takeover::move_bookmarks() noexcept {
  for (const std::uint32_t lane : held_) forget_lost(lane);
  if (held_.size() == 1) seat_.lane(held_.front())->save(bookmark_of(held_.front()));
  if (held_.size() > 1) save_all_at_once();
  for (const std::uint32_t lane : held_) lanes_[lane] = {};
  held_.clear();
  blocks_.clear();
  holds_end_of_epoch_ = false;
}

// All but those of a dead receiver's that have yet to be reported.
void Takeover::forget_lost(std::uint32_t lane) noexcept {
  LaneReader& reader = *seat_.lane(lane);
  const std::optional<std::uint64_t> first = reader.first_lost();
  if (!first) return;
  const std::uint64_t next = *first + lanes_[lane].reported_lost;
  const bool more = !seat_.inherited().empty() && next < seat_.inherited()[lane].records;
  reader.set_first_lost(more ? std::optional(next) : std::nullopt);
}

// Moves the bookmark though the application is not done with what it passes.
void Takeover::save_unused(std::uint32_t lane) noexcept {
  LaneReader& reader = *seat_.lane(lane);
  Held& held = lanes_[lane];
  if (held.first_dataset && !reader.first_lost()) reader.set_first_lost(held.first_dataset);
  reader.save(bookmark_of(lane));
  held.ring_bytes = held.entries = 0;
  std::erase_if(blocks_, [&](const HeldBlock& block) { return block.lane == lane; });
}

// An epoch ends in every lane or in none. The releases keep these steps in order for a successor,
// whose acquire is the taking of the seat's lock.
void Takeover::save_all_at_once() noexcept {
  Atomic32& staged_counts = seat_.seat().staged_counts;
  for (const std::uint32_t lane : held_) seat_.lane(lane)->stage(bookmark_of(lane).pack());
  staged_counts.store(1, std::memory_order_release);
  for (const std::uint32_t lane : held_) {
    seat_.lane(lane)->save(bookmark_of(lane));
    seat_.lane(lane)->stage(0);
  }
  staged_counts.store(0, std::memory_order_release);
}

}  // namespace ringfeed::detail
