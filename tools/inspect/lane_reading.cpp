#include <algorithm>

#include "cursor_snapshot.hpp"
#include "item_reader.hpp"
#include "reading.hpp"

namespace ringfeed::tools {
namespace {

using EntryKind = ring::Entry::Kind;

double share_of(std::size_t part, std::size_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

bool is_seated(const SeatReading& seat) { return seat.receiver.present; }

/// Takes one LaneReading. A busy lane may go right round meanwhile, so an entry that is not there
/// is a fault only if the cursor has yet to pass it afterwards.
class LaneSurvey {
 public:
  LaneSurvey(const Channel& channel, std::uint32_t index, std::span<const SeatReading> seats)
      : channel_(channel), file_(channel.file), geometry_(file_.geometry()), seats_(seats) {
    lane_.index = index;
  }

  LaneReading run() && {
    const bool was_present = file_.is_locked(lane_byte(lane_.index));
    read_cursors();
    read_waiting_entries();
    read_blocks();
    const std::optional<SlotBody> last = entry_before(lane_.head);

    const std::uint64_t generation = control_.generation;
    file_.read_control(lane_.index, control_);
    const bool present = was_present || file_.is_locked(lane_byte(lane_.index));
    lane_.sender = read_party(channel_, control_.party, lane_byte(lane_.index), present);
    lane_.datasets = control_.records;
    lane_.bytes = control_.bytes;
    if (present) lane_.reserved_for = age_of(control_.reserved_since_ns);
    const bool settled = generation == control_.generation && control_.head <= lane_.head;
    if (last && settled) find_state(*last);
    find_faults(!last && settled && lane_.head != 0);
    lane_.fill = std::min(lane_.fill, 1.0);
    return std::move(lane_);
  }

 private:
  // With no receiver left, those that have gone show what was never read.
  std::uint64_t slowest_tail() const {
    SeatFlags flags{};
    for (std::size_t seat = 0; seat < seats_.size(); ++seat) {
      const PartyReading& receiver = seats_[seat].receiver;
      if (!receiver.present && receiver.state != State::vacant)
        flags.dead |= static_cast<std::uint16_t>(1U << seat);
    }
    if (std::ranges::none_of(seats_, is_seated)) flags = {};
    return CursorSnapshot(flags, control_, seats_.size(), ~std::uint64_t{0}).slowest();
  }

  std::optional<SlotBody> entry_before(std::uint64_t entry) const {
    return entry != 0 ? file_.entry(lane_.index, entry - 1) : std::nullopt;
  }

  // The head first, so that a sound lane never looks overfull.
  void read_cursors() {
    file_.read_control(lane_.index, control_);
    lane_.head = true_head(control_.head, file_.slots(lane_.index, control_.head, 1)[0]);
    file_.read_control(lane_.index, control_);
    cursor_ = slowest_tail();
    lane_.tail = std::min(cursor_, lane_.head);
  }

  void read_waiting_entries() {
    const std::size_t entries = std::min<std::uint64_t>(lane_.head - lane_.tail, geometry_.slots);
    const std::vector<Slot> slots = file_.slots(lane_.index, lane_.tail, entries);
    std::size_t ring_bytes = 0;
    for (std::size_t nth = 0; nth < entries; ++nth) {
      const SlotBody body = slots[nth].read();
      if (!slots[nth].commits(lane_.tail + nth) ||
          entry_fault(body, geometry_.ring_bytes) != nullptr) {
        bad_entry_ = lane_.tail + nth;
      }
      ring_bytes += footprint(body.record_bytes, body.blocks);
      lane_.epoch_finished |= body.kind == EntryKind::marker && geometry_.fixed_senders != 0;
      if (body.kind != EntryKind::record) continue;
      lane_.waiting_bytes += body.record_bytes;
      if (body.ends_record()) ++lane_.waiting_datasets;
      if (!lane_.epoch_finished) ++lane_.takeable_records;
      if (body.blocks != 0) ++entries_with_blocks_;
    }
    if (lane_.waiting_bytes == 0 && entries_with_blocks_ == 0) return;
    lane_.fill =
        std::max({share_of(ring_bytes, geometry_.ring_bytes), share_of(entries, geometry_.slots),
                  geometry_.depth != 0 ? share_of(lane_.waiting_datasets, geometry_.depth) : 0});
  }

  void read_blocks() {
    const std::vector<BlockSlot> table = file_.block_table(lane_.index);
    std::vector<const BlockSlot*> blocks;
    std::uint64_t latest = 0;
    for (const BlockSlot& block : table) {
      if (!is_valid_block(geometry_, block.size, block.place) || block.entry >= lane_.head)
        continue;
      blocks.push_back(&block);
      latest = std::max<std::uint64_t>(latest, block.entry);
    }

    std::size_t waiting = 0;
    std::size_t latest_blocks = 0;
    for (const BlockSlot* const block : blocks) {
      if (block->entry >= lane_.tail) waiting += block->size;
      if (block->entry != latest) continue;
      lane_.latest_block_bytes += block->size;
      ++latest_blocks;
    }
    lane_.waiting_bytes += waiting;
    lane_.fill = std::max(lane_.fill, share_of(waiting, entry_limit(geometry_)));
    if (geometry_.depth == 0) {
      const std::size_t with_next = waiting + lane_.latest_block_bytes;
      lane_.fill = std::max(lane_.fill, paced_fill(geometry_, entries_with_blocks_, with_next));
    }
    for (std::size_t seat = 0; seat < seats_.size(); ++seat)
      count_kept(blocks, seat, latest_blocks);
  }

  void count_kept(std::span<const BlockSlot* const> blocks, std::size_t seat,
                  std::size_t latest_blocks) {
    if (seats_[seat].receiver.state == State::dead) return;
    std::size_t bytes = 0;
    std::size_t kept = 0;
    for (const BlockSlot* const block : blocks) {
      if ((block->holders >> seat & 1U) == 0 || block->entry >= control_.cursors[seat].tail)
        continue;
      bytes += block->size;
      ++kept;
    }
    lane_.kept_bytes = std::max(lane_.kept_bytes, bytes);
    lane_.lends_no_more |=
        kept != 0 && !may_keep(geometry_, bytes + lane_.latest_block_bytes, kept + latest_blocks);
  }

  void find_state(const SlotBody& last) {
    State& state = lane_.sender.state;
    lane_.slicing = last.kind == EntryKind::record && last.part != only_part;
    if (last.kind == EntryKind::left && last.record_bytes != 0) {
      state = State::aborted;
      const char* const fault = entry_fault(last, geometry_.ring_bytes);
      lane_.reason = fault != nullptr ? fault : abort_reason(file_.record(lane_.index, last).bytes);
    } else if (last.kind == EntryKind::left) {
      const std::optional<SlotBody> before = entry_before(lane_.head - 1);
      state = before && before->kind == EntryKind::marker ? State::finished : State::left;
    } else if (last.kind == EntryKind::marker && lane_.tail < lane_.head &&
               state != State::stopped) {
      state = State::finished;
    } else if (!lane_.sender.present) {
      state = State::dead;
    }
  }

  void find_faults(bool last_entry_missing) {
    const bool refused =
        std::ranges::any_of(std::span(control_.cursors).first(seats_.size()),
                            [](const Cursor& cursor) { return cursor.refused != 0; });
    // A seat that has gone does not hold the sender back for the others.
    const bool guarded = seats_.size() == 1 || std::ranges::all_of(seats_, is_seated);
    if (refused) {
      lane_.reason = "its receiver found it corrupt, and reads it no more";
    } else if (cursor_ > control_.head + 1) {
      lane_.reason = "a cursor is beyond its last entry";
    } else if (last_entry_missing) {
      lane_.reason = "its last entry was overwritten";
    } else if (bad_entry_ && *bad_entry_ >= slowest_tail() && guarded) {
      lane_.reason = format("entry {} was overwritten", *bad_entry_);
    } else {
      return;
    }
    lane_.sender.state = State::corrupt;
  }

  const Channel& channel_;
  const SegmentFile& file_;
  const Geometry& geometry_;
  std::span<const SeatReading> seats_;
  LaneControl control_;
  LaneReading lane_;
  std::uint64_t cursor_ = 0;
  std::size_t entries_with_blocks_ = 0;
  std::optional<std::uint64_t> bad_entry_;  // The last of them.
};

}  // namespace

LaneReading read_lane(const Channel& channel, std::uint32_t index,
                      std::span<const SeatReading> seats) {
  return LaneSurvey(channel, index, seats).run();
}

}  // namespace ringfeed::tools
