#include "seat_reuse.hpp"

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "scope_exit.hpp"

namespace ringfeed::detail {
namespace {

/// How far a receiver has read.
struct ReadingPlace {
  std::vector<Bookmark> lanes;
  std::uint32_t turn = 0;

  bool operator==(const ReadingPlace&) const = default;
};

// For an entry that the sender keeps, or the next that it will commit.
std::uint64_t records_before(const Lane& lane, std::uint64_t entry) {
  if (entry == 0) return 0;
  // The slot before is read first: the sender can reuse it only after it has committed `entry`.
  const Slot& last = lane.slot(entry - 1);
  std::uint32_t sequence = last.sequence.load(std::memory_order_relaxed);
  if (last.read().ends_record()) ++sequence;
  if (lane.committed(entry)) sequence = lane.slot(entry).sequence.load(std::memory_order_relaxed);
  return widen(sequence, 32, lane.control->records.load(std::memory_order_relaxed));
}

// The acquires pair with the releases in LaneReader::advance() and LaneReader::show().
Bookmark place_in_lane(const Lane& lane, const Cursor& cursor) {
  const std::uint64_t tail = cursor.tail.load(std::memory_order_acquire);
  const std::uint64_t records = records_before(lane, tail);
  const Bookmark shown =
      Bookmark::unpack(cursor.shown.load(std::memory_order_acquire), tail, records);
  auto notes = std::bit_cast<EpochNotes>(shown.notes);
  if (records != shown.records) notes.has_begun = true;
  return {tail, records, shown.open, std::bit_cast<std::uint8_t>(notes)};
}

Missed committed_so_far(const Lane& lane) {
  const std::uint64_t head = lane.head();
  if (head == 0) return {};
  const SlotBody last = lane.slot(head - 1).read();
  const bool is_in_record = last.kind == ring::Entry::Kind::record && !last.ends_record();
  return {head, records_before(lane, head) + (is_in_record ? 1 : 0)};
}

// For each marker among these entries, what is missed if that marker is the last to be.
std::vector<Missed> markers_in(const Lane& lane, std::uint64_t tail, std::uint64_t head) {
  std::vector<Missed> markers;
  for (std::uint64_t entry = tail; entry < head && lane.committed(entry); ++entry) {
    if (lane.slot(entry).read().kind == ring::Entry::Kind::marker)
      markers.push_back({entry + 1, records_before(lane, entry)});
  }
  return markers;
}

/// The holder of a seat's lock, on its way through the steps.
class Newcomer {
 public:
  Newcomer(Segment& segment, const ByteLocks& locks, std::uint32_t seat)
      : segment_(segment),
        header_(segment.header()),
        locks_(locks),
        index_(seat),
        seat_(header_.seats[seat]),
        bit_(static_cast<std::uint16_t>(1U << seat)),
        lanes_(segment.geometry().lanes) {}

  void clear_seat() {
    seat_.begin_change();
    seat_.abandoned.store(1, std::memory_order_relaxed);  // Until its cursors mean something.
    seat_.party.pid.store(static_cast<std::uint64_t>(getpid()), std::memory_order_relaxed);
    seat_.party.waited_ns.store(0, std::memory_order_relaxed);
    seat_.deliveries.reset();
    for_each_lane([&](const Lane& lane) {
      lane.control->cursors[index_].tail.store(0, std::memory_order_relaxed);
    });
  }

  /// Fails once no other seat attends, as the senders may have been told that all are gone.
  bool attend() {
    const bool attends = header_.change_flags([&](SeatFlags& flags) {
      if ((flags.attending() & ~std::uint32_t{bit_}) == 0) return false;
      flags.closed &= static_cast<std::uint16_t>(~bit_);
      flags.dead &= static_cast<std::uint16_t>(~bit_);
      ++flags.retakings;
      return true;
    });
    full_fence();
    return attends;
  }

  /// The senders are held meanwhile, so even a guide in a flood soon comes to rest.
  std::optional<ReadingPlace> find_place(Deadline& deadline) {
    using namespace std::chrono_literals;
    for (;; std::this_thread::sleep_for(100us)) {
      bool has_guide = false;
      for (std::uint32_t guide = 0; guide < segment_.geometry().seats; ++guide) {
        if (guide == index_ || (header_.flags().attending() >> guide & 1U) == 0) continue;
        if (std::optional<ReadingPlace> place = copy_place(guide)) return place;
        has_guide |= locks_.held_by_another(open_seat_byte(guide));
      }
      if (!has_guide || deadline.remaining(now()) <= 0s) return std::nullopt;
    }
  }

  std::vector<Missed> settle_at(const ReadingPlace& place) {
    std::vector<Missed> missed(lanes_.size());
    for_each_lane([&](const Lane& lane) {
      // The head comes first, as a commit before it may have set the seat's bit.
      missed[lane.index] = committed_so_far(lane);
      for (BlockSlot& block : std::span(lane.blocks, blocks_per_lane)) {
        if ((block.holders.load(std::memory_order_relaxed) & bit_) != 0)
          block.holders.fetch_and(~std::uint32_t{bit_}, std::memory_order_relaxed);
      }
      Cursor& cursor = lane.control->cursors[index_];
      cursor.shown.store(place.lanes[lane.index].pack(), std::memory_order_relaxed);
      // Pairs with the acquire in CursorSnapshot, after which the sender overwrites what was read.
      cursor.tail.store(place.lanes[lane.index].entry, std::memory_order_release);
    });
    seat_.turn.store(place.turn, std::memory_order_relaxed);
    seat_.abandoned.store(0, std::memory_order_relaxed);
    seat_.end_change();
    return missed;
  }

  /// The newcomer's first epoch is the first that some lane has yet to finish. To pass over what
  /// the other lanes have sent for later epochs would leave a gap in those.
  void keep_later_epochs(const ReadingPlace& place, std::vector<Missed>& missed) {
    std::vector<std::vector<Missed>> markers(lanes_.size());
    for_each_lane([&](const Lane& lane) {
      markers[lane.index] =
          markers_in(lane, place.lanes[lane.index].entry, missed[lane.index].entries);
    });
    const std::size_t whole_epochs =
        std::ranges::min_element(markers, {}, std::ranges::size)->size();
    for (std::size_t index = 0; index < markers.size(); ++index) {
      if (markers[index].size() > whole_epochs) missed[index] = markers[index][whole_epochs];
    }
  }

 private:
  template <class Visit>
  void for_each_lane(Visit visit) {
    for (std::uint32_t index = 0; index < lanes_.size(); ++index) {
      std::optional<Lane>& lane = lanes_[index];
      try {
        if (!lane && segment_.lane_in_use(index)) lane = segment_.map_lane(index, Pages::expect);
      } catch (const Error& error) {
        if (error.code() != Errc::corrupt_segment) throw;  // Reading the lane will report that.
      }
      if (lane) visit(*lane);
    }
  }

  // Nothing if the guide moved meanwhile. The acquires pair with the releases in Seat::end_change()
  // and LanePicker.
  std::optional<ReadingPlace> copy_place(std::uint32_t guide) {
    const Seat& seat = header_.seats[guide];
    const auto look = [&] {
      ReadingPlace place{std::vector<Bookmark>(lanes_.size()),
                         seat.turn.load(std::memory_order_acquire)};
      for_each_lane([&](const Lane& lane) {
        place.lanes[lane.index] = place_in_lane(lane, lane.control->cursors[guide]);
      });
      return place;
    };
    const std::uint32_t changes = seat.changes.load(std::memory_order_acquire);
    if (changes % 2 != 0) return std::nullopt;
    ReadingPlace place = look();
    if (look() != place || seat.changes.load(std::memory_order_relaxed) != changes)
      return std::nullopt;
    return place;
  }

  Segment& segment_;
  Header& header_;
  const ByteLocks& locks_;
  std::uint32_t index_;
  Seat& seat_;
  std::uint16_t bit_;
  std::vector<std::optional<Lane>> lanes_;
};

}  // namespace

std::optional<SeatClaim> retake_seat(std::shared_ptr<Segment> segment, std::uint32_t seat,
                                     const Settings& settings, Deadline& deadline) {
  const auto locks = std::make_shared<ByteLocks>(segment->file());
  // One newcomer at a time, or two could each wait for the other to be its guide.
  if (!locks->try_hold(name_byte)) return std::nullopt;
  const ScopeExit release([&] { locks->release(name_byte); });
  if ((segment->header().flags().attending() & ~(1U << seat)) == 0 ||
      !locks->try_hold(held_seat_byte(seat))) {
    return std::nullopt;
  }
  Newcomer newcomer(*segment, *locks, seat);
  newcomer.clear_seat();
  if (!locks->try_hold(open_seat_byte(seat)) || !newcomer.attend()) return std::nullopt;
  std::optional<ReadingPlace> place = newcomer.find_place(deadline);
  if (!place) return std::nullopt;
  std::vector<Missed> missed = newcomer.settle_at(*place);
  if (settings.counts_epochs && segment->geometry().fixed_senders != 0)
    newcomer.keep_later_epochs(*place, missed);
  return SeatClaim{std::move(segment), locks, seat, std::move(place->lanes), std::move(missed)};
}

}  // namespace ringfeed::detail
