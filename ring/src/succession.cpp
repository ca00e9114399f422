#include "succession.hpp"

#include <ringfeed/error.hpp>

namespace ringfeed::detail {
namespace {

Bookmark rewind_lane(const Lane& lane, bool staged_counts) {
  Cursor& cursor = lane.control->cursors[0];
  const std::uint64_t staged = cursor.staged.load(std::memory_order_relaxed);
  // Pairs with the acquire in CursorSnapshot.
  if (staged_counts && staged != 0) cursor.bookmark.store(staged, std::memory_order_release);
  // Keeps the two in order for a successor, whose acquire is the taking of the seat's lock.
  cursor.staged.store(0, std::memory_order_release);
  const Bookmark bookmark = lane.bookmark(0);
  // Its receiver died between marking a record as lost and moving the bookmark past it.
  if (cursor.lost_from.load(std::memory_order_relaxed) > bookmark.records) {
    cursor.lost_from.store(0, std::memory_order_relaxed);
  }
  cursor.tail.store(bookmark.entry, std::memory_order_relaxed);

  for (BlockSlot& block : std::span(lane.blocks, blocks_per_lane)) {
    // The sender leaves a held block alone, so its entry cannot change in between. The acquire
    // pairs with the release in BlockPool::hand_over(), and the release with holders_of().
    if (block.holders.load(std::memory_order_acquire) != 0 &&
        block.entry.load(std::memory_order_relaxed) < bookmark.entry) {
      block.holders.store(0, std::memory_order_release);
    }
  }
  return bookmark;
}

}  // namespace

bool can_be_taken_over(const Segment& segment) {
  const SeatFlags flags = segment.header().flags();
  return segment.geometry().seats == 1 && flags.any_attending() && flags.stopped == 0 &&
         segment.header().seats[0].succession.load(std::memory_order_relaxed) != Succession::none;
}

std::vector<Bookmark> rewind_to_bookmarks(Segment& segment) {
  Atomic32& staged_counts = segment.header().seats[0].staged_counts;
  std::vector<Bookmark> bookmarks(segment.geometry().lanes);
  for (std::uint32_t index = 0; index < bookmarks.size(); ++index) {
    if (!segment.lane_in_use(index)) continue;
    try {
      bookmarks[index] = rewind_lane(segment.map_lane(index, Pages::expect),
                                     staged_counts.load(std::memory_order_relaxed) != 0);
    } catch (const Error& error) {
      if (error.code() != Errc::corrupt_segment) throw;  // Reading the lane will report that.
    }
  }
  // After all of the above, for a successor, whose acquire is the taking of the seat's lock.
  staged_counts.store(0, std::memory_order_release);
  return bookmarks;
}

}  // namespace ringfeed::detail
