#include "lane_reader.hpp"

#include "fail.hpp"

namespace ringfeed::detail {

void read_refs(const Lane& lane, const SlotBody& body, std::vector<BlockRef>& refs) {
  refs.clear();
  for (std::size_t nth = 0; nth < body.blocks; ++nth) refs.push_back(lane.ref(body, nth));
}

void FullEntry::borrow(Loans& loans, std::span<const BlockRef> refs) {
  // Nothing is lent until all are mapped: a lease dropped on an error would free its block.
  for (const BlockRef& ref : refs) loans.prepare(ref);
  for (const BlockRef& ref : refs) blocks.push_back({ref.label, ref.bytes, loans.lend(ref)});
  if (refs.back().label == BlockRef::the_record) {
    bytes = blocks.back().bytes();
    record_lease = std::move(blocks.back().lease);
    blocks.pop_back();
  }
}

LaneReader::LaneReader(Segment& segment, std::uint32_t index, std::uint32_t seat,
                       const Ringer& ringer, std::shared_ptr<ByteLocks> seat_lock)
    : segment_(segment),
      lane_(segment.map_lane(index, Pages::expect)),
      cursor_(lane_.control->cursors[seat]),
      seat_(seat),
      ringer_(ringer),
      seat_lock_(std::move(seat_lock)) {
  entry_.lane = index;
}

LaneReader::~LaneReader() {
  if (origin_.inherited()) return;
  // Its leases may have been copied, and a closed seat holds only what lies behind its cursor.
  if (loaded_ && (entry_.record_lease || !entry_.blocks.empty())) pop();
  if (loans_) loans_->forget_all();
}

void LaneReader::start_at(const Bookmark& place) noexcept {
  tail_ = place.entry;
  records_ = place.records;
  open_ = place.open;
  inside_record_ = tail_ != 0;  // For all that a successor knows.
}

void LaneReader::start_late(const Bookmark& place, const Missed& missed) noexcept {
  start_at(place);
  missed_ = missed;
  is_late_ = true;
}

void LaneReader::start_at_bookmark() noexcept {
  const Bookmark bookmark = lane_.bookmark(seat_);
  start_at(bookmark);
  suspect_ = stamp_lost_ = cursor_.refused.load(std::memory_order_relaxed) != 0;
  save(bookmark);
}

void LaneReader::ring_sender() const noexcept {
  Bell& bell = *lane_.sender_bell;
  if (ringer_.is_asleep(bell) && tail_ >= bell.ring_at.load(std::memory_order_relaxed)) {
    Ringer::wake(bell);
  }
}

void LaneReader::drop_leases() noexcept { entry_.drop_leases(); }

bool LaneReader::stamp_is_stray() const {
  const std::uint32_t stamp = lane_.slot(tail_).stamp.load(std::memory_order_relaxed);
  const std::uint32_t slots = lane_.slot_mask + 1;
  return stamp != stamp_of(tail_) && stamp != (tail_ < slots ? 0 : stamp_of(tail_ - slots));
}

void LaneReader::probe(const ByteLocks& locks) {
  if (loans_) loans_->forget_freed();
  if (paused_ || suspect_ || lane_.committed(tail_)) return;
  // The lock is looked at first: all that a sender committed shows by the time its lock has gone.
  const bool abandoned = open_ && !locks.held_by_another(lane_byte(lane_.index));
  // The head is stored after the stamp, so it is ahead of a missing stamp only by corruption.
  const bool head_is_ahead = lane_.control->head.load(std::memory_order_acquire) > tail_;
  if (lane_.committed(tail_)) return;
  stamp_lost_ = head_is_ahead || stamp_is_stray();
  suspect_ = abandoned || stamp_lost_;
}

void LaneReader::load() {
  try {
    if (stamp_lost_) {
      const bool known = cursor_.refused.load(std::memory_order_relaxed) != 0;
      fail(Errc::corrupt_segment, "{}",
           known ? "an earlier receiver found it so" : "its stamp was overwritten");
    }
    if (suspect_) {
      entry_.kind = Kind::died;
      entry_.bytes = {};
    } else {
      load_committed();
    }
  } catch (const Error& error) {
    // Anything else, like a lack of address space, leaves the entry to be tried again.
    if (error.code() != Errc::corrupt_segment) throw;
    throw refuse(error.what());
  }
  entry_.sequence = records_;
  loaded_ = true;
}

LaneError LaneReader::refuse(std::string_view why) {
  entry_.blocks.clear();
  refused_ = paused_ = true;
  cursor_.refused.store(1, std::memory_order_relaxed);
  return {Errc::corrupt_segment,
          format("lane {} of {} is corrupt at entry {}: {}; look for a stray write in its sender. "
                 "The other lanes go on",
                 lane_.index, segment_.label(), tail_, why),
          lane_.index, false};
}

void LaneReader::load_committed() {
  const Slot& slot = lane_.slot(tail_);
  const SlotBody body = slot.read();
  const std::size_t offset = body.position & lane_.ring_mask;
  if (const char* const fault = entry_fault(body, std::size_t{lane_.ring_mask} + 1)) {
    fail(Errc::corrupt_segment, "{}", fault);
  }
  if (body.kind != Kind::joined && !open_) fail(Errc::corrupt_segment, "its kind is out of place");
  if ((body.part & first_part) == 0 && !inside_record_) {
    fail(Errc::corrupt_segment, "it continues a record that never began");
  }
  if (slot.sequence.load(std::memory_order_relaxed) != static_cast<std::uint32_t>(records_)) {
    fail(Errc::corrupt_segment, "its sequence number is not {}", records_);
  }

  // If the lane was open, its last sender never left. This entry is read again after that news.
  entry_.kind = body.kind == Kind::joined && open_ ? Kind::died : body.kind;
  entry_.part = body.part;
  entry_.bytes = {lane_.ring + offset, body.record_bytes};
  if (body.blocks != 0 && !is_catching_up()) load_blocks(body);
}

void LaneReader::load_blocks(const SlotBody& body) {
  if (!loans_) {
    refs_.reserve(max_entry_blocks);
    entry_.blocks.reserve(max_entry_blocks);
    const Access access = segment_.geometry().seats == 1 ? Access::read_write : Access::read_only;
    loans_ =
        std::make_shared<Loans>(segment_, lane_, Terms{1U << seat_, access}, ringer_, seat_lock_);
  }
  read_refs(lane_, body, refs_);
  entry_.borrow(*loans_, refs_);
  if (is_late_) {
    // The sender may not have known of this seat. The release in advance() shows these bits to it.
    for (const BlockRef& ref : refs_)
      lane_.blocks[ref.index].holders.fetch_or(1U << seat_, std::memory_order_relaxed);
  }
  entry_.keepable = loans_->within_budget();
}

std::size_t LaneReader::waiting_entries() const {
  const std::uint64_t head = lane_.head();
  return refused_ || head < tail_ ? 0 : std::min<std::uint64_t>(head - tail_, lane_.slot_mask + 1);
}

std::size_t LaneReader::waiting_records() const {
  const std::size_t entries = waiting_entries();
  if (entries == 0) return 0;
  const Slot& last = lane_.slot(tail_ + entries - 1);
  const std::uint32_t before_last =
      last.sequence.load(std::memory_order_relaxed) - static_cast<std::uint32_t>(records_);
  const std::size_t records =
      std::min<std::size_t>(before_last + (last.read().ends_record() ? 1 : 0), entries);
  const std::uint64_t to_pass = missed_.records - std::min(missed_.records, records_);
  return records - std::min<std::size_t>(records, to_pass);
}

}  // namespace ringfeed::detail
