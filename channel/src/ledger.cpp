#include "ledger.hpp"

#include <bit>

namespace ringfeed::detail {
namespace {

// Senders may come and go without end while an application waits on fileno(). Holding back more of
// their entries than this could fill the lane.
constexpr std::uint8_t most_events_held = 8;

}  // namespace

Ledger::Ledger(SeatReader& reader, const Source& source)
    : reader_(reader), source_(source), lanes_(reader.geometry().lanes) {
  held_.reserve(lanes_.size());
  leases_.reserve(max_entry_blocks);
}

// Whether it is all in the lane, and can stay there without ever stalling its sender.
bool Ledger::can_repeat(const FullEntry& record) const noexcept {
  const bool has_blocks = record.record_lease || !record.blocks.empty();
  const std::size_t in_ring =
      footprint(record.record_lease ? 0 : record.bytes.size(), record.blocks.size() + 1);
  const bool roomy_ring = reader_.geometry().ring_bytes >= 64 * kib;
  return record.part == only_part && (record.keepable || !has_blocks) &&
         (roomy_ring || in_ring <= 2 * kib);
}

void Ledger::pop_record(const FullEntry& record) noexcept {
  const std::uint32_t lane = record.lane;
  const bool ends_dataset = (record.part & last_part) != 0;
  const bool repeatable = can_repeat(record);
  // No block may be reused while the bookmark is before it.
  for (const EntryBlock& block : record.blocks) leases_.push_back(block.lease);
  if (record.record_lease) leases_.push_back(record.record_lease);
  reader_.pop();

  if (!repeatable) {
    save(lane, ends_dataset);
    leases_.clear();
  }
  if (ends_dataset) {
    hold(lane);
    lanes_[lane].dataset = true;
  }
}

void Ledger::pass_event(std::uint32_t lane) noexcept {
  Held& held = lanes_[lane];
  if (held.listed && held.events < most_events_held) {
    ++held.events;
  } else {
    save(lane, held.dataset);
  }
}

void Ledger::hold(std::uint32_t lane) noexcept {
  if (reader_.lane(lane) != nullptr && !std::exchange(lanes_[lane].listed, true)) {
    held_.push_back(lane);
  }
}

void Ledger::settle() noexcept {
  if (held_.size() == 1) save(held_.front(), false);
  if (held_.size() > 1) save_all_at_once();
  for (const std::uint32_t lane : held_) lanes_[lane] = {};
  held_.clear();
  leases_.clear();
}

Bookmark Ledger::bookmark_of(std::uint32_t lane, bool owed) const noexcept {
  Notes notes = source_.notes_on(lane);
  notes.owed = notes.owed || owed;
  return reader_.lane(lane)->here(std::bit_cast<std::uint8_t>(notes));
}

void Ledger::save(std::uint32_t lane, bool owed) noexcept {
  reader_.lane(lane)->save(bookmark_of(lane, owed));
}

// An epoch ends in every lane or in none. The releases keep these steps in order for a successor,
// whose acquire is the taking of the seat's lock.
void Ledger::save_all_at_once() noexcept {
  Atomic32& staged_counts = reader_.seat().staged_counts;
  for (const std::uint32_t lane : held_) reader_.lane(lane)->stage(bookmark_of(lane, false).pack());
  staged_counts.store(1, std::memory_order_release);
  for (const std::uint32_t lane : held_) {
    save(lane, false);
    reader_.lane(lane)->stage(0);
  }
  staged_counts.store(0, std::memory_order_release);
}

}  // namespace ringfeed::detail
