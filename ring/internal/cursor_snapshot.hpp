#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "layout.hpp"

namespace ringfeed::detail {

/// How far the seats had got in one lane, at one moment.
class CursorSnapshot {
 public:
  /// `head` is the number of entries committed. `flags` are read before the cursors, so that the
  /// cursor of a closed seat is its last.
  CursorSnapshot(SeatFlags flags, const LaneControl& control, std::size_t seats, std::uint64_t head)
      : head_(head), slowest_(head), oldest_(head) {
    for (std::uint32_t seat = 0; seat < seats; ++seat) {
      if ((flags.dead >> seat & 1U) != 0) continue;
      const Cursor& cursor = control.cursors[seat];
      // Pairs with the release in LaneReader::advance().
      tails_[seat] = cursor.tail.load(std::memory_order_acquire);
      if ((flags.closed >> seat & 1U) != 0) {
        closed_ |= 1U << seat;
      } else {
        reading_ |= 1U << seat;
        // A newcomer may start anywhere in what the sender has kept.
        if (tails_[seat] == 0) tails_[seat] = control.oldest.load(std::memory_order_relaxed);
        slowest_ = std::min(slowest_, tails_[seat]);
        // Pairs with the release in LaneReader::save().
        if (const std::uint64_t bookmark = cursor.bookmark.load(std::memory_order_acquire)) {
          oldest_ = std::min(oldest_, Bookmark::unpack(bookmark, head, 0).entry);
        }
      }
    }
    oldest_ = std::min(oldest_, slowest_);
  }

  /// For a queue or a stream. Nothing counts as waiting there, and any holder holds a block. The
  /// acquire pairs with the release in QueueList::retire().
  CursorSnapshot(const Atomic64& oldest, std::uint64_t head)
      : head_(head),
        slowest_(head),
        oldest_(std::min(head, oldest.load(std::memory_order_acquire))),
        reading_(kept_bit),
        borrowers_(~kept_bit) {}

  std::uint64_t head() const { return head_; }
  /// The first entry that some seat has yet to consume.
  std::uint64_t slowest() const { return slowest_; }
  /// The first entry that some seat, or its successor, may yet read.
  std::uint64_t oldest() const { return oldest_; }
  /// A bit for each seat that will get what is committed next, taken yet or not.
  std::uint32_t reading() const { return reading_; }

  /// Whether a seat may yet read a block with these `holders`, last named by `entry`.
  bool holds(std::uint32_t holders, std::uint64_t entry) const {
    if ((holders & (reading_ | borrowers_)) != 0) return true;
    for (std::uint32_t closed = holders & closed_; closed != 0; closed &= closed - 1) {
      if (entry < tails_[static_cast<std::size_t>(std::countr_zero(closed))]) return true;
    }
    return false;
  }

 private:
  std::array<std::uint64_t, max_seats> tails_;  // Set for every seat in either mask.
  std::uint64_t head_;
  std::uint64_t slowest_;
  std::uint64_t oldest_;
  std::uint32_t reading_ = 0;
  std::uint32_t closed_ = 0;
  std::uint32_t borrowers_ = 0;
};

}  // namespace ringfeed::detail
