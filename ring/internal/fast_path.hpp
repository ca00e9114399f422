#pragma once

#include "lane_writer.hpp"
#include "seat_reader.hpp"

namespace ringfeed::detail {

/// Short cuts for a flood of small records in one lane. Each does just what the plain path would,
/// or else does nothing and says so, and its caller then takes the plain path. They read no clock
/// and make no call of their own, so few registers need saving.
struct FastPath {
  /// For LaneWriter::reserve(), `fill(place)` and commit().
  template <class Fill>
  [[gnu::always_inline]] static bool write(LaneWriter& writer, std::size_t bytes,
                                           Fill fill) noexcept {
    const std::size_t size = align_up(bytes, record_alignment);
    const std::uint32_t place = writer.place_for(size);
    if (!writer.has_room_for_small(bytes, place, size) || !writer.is_undisturbed() ||
        !writer.probe_timer_.skip()) [[unlikely]] {
      return false;
    }
    fill(writer.lane_.ring + (place & writer.lane_.ring_mask));
    writer.append(
        {place, static_cast<std::uint32_t>(bytes), 0, ring::Entry::Kind::record, only_part});
    return true;
  }

  /// For SeatReader::peek().
  [[gnu::always_inline]] static const FullEntry* peek(SeatReader& seat) noexcept {
    LaneReader* const reader = seat.flooding_;
    if (reader == nullptr || seat.origin_.inherited() || !seat.probe_timer_.skip() ||
        !reader->load_another_small_record()) [[unlikely]] {
      return nullptr;
    }
    seat.current_ = reader;
    return &reader->loaded();
  }

  /// For when that gives nothing. If records come singly, as answers, this polls for a microsecond
  /// and returns whether one came. Starting a proper wait would take as long as the answer does.
  [[gnu::noinline]] static bool await_answer(SeatReader& seat, Timeout timeout) noexcept {
    if (seat.flooding_ == nullptr || seat.turns_ - seat.turns_at_wait_ != 1 ||
        seat.current_ != nullptr || timeout == no_wait || seat.origin_.inherited() ||
        !seat.sleeper_.may_spin()) {
      return false;
    }
    const LaneReader& reader = *seat.flooding_;
    const Lane& lane = reader.lane_;
    const Slot& slot = lane.slot(reader.tail_);
    const std::size_t size = align_up(reader.entry_.bytes.size(), record_alignment);
    const auto last = static_cast<std::size_t>(reader.entry_.bytes.data() - lane.ring);
    // Where a record like the last would end. It then comes beside the stamp, and not after it.
    const std::byte* const likely = lane.ring + ((last + 2 * size - 1) & lane.ring_mask);
    for (int looks = 0; looks < 1024; ++looks) {
      prefetch_to_read(likely);
      if (!slot.commits(reader.tail_)) continue;
      seat.turns_at_wait_ = seat.turns_;
      return true;
    }
    return false;
  }

  /// For SeatReader::pop().
  [[gnu::always_inline]] static bool pop(SeatReader& seat) noexcept {
    LaneReader* const reader = seat.current_;
    if (reader != seat.flooding_ || reader == nullptr || seat.origin_.inherited() ||
        seat.turns_ % 256 == 255) [[unlikely]] {
      return false;
    }
    seat.current_ = nullptr;
    ++seat.turns_;
    const Bell& bell = *reader->lane_.sender_bell;
    reader->advance();
    ++reader->records_;
    reader->loaded_ = reader->inside_record_ = false;
    if (reader->ringer_.may_sleep(bell)) reader->ring_sender();
    return true;
  }
};

}  // namespace ringfeed::detail
