#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include <ringfeed/ring.hpp>

#include "attendance.hpp"
#include "bell.hpp"
#include "block_pool.hpp"
#include "geometry.hpp"

namespace ringfeed::detail {

/// The sender of one lane: reserve, write, then commit or discard.
class LaneWriter {
 public:
  using Kind = ring::Entry::Kind;

  /// The most that a marker and close() can carry.
  static constexpr std::size_t max_marker_bytes = 64;
  static constexpr std::size_t max_farewell_bytes = 4 * kib;

  LaneWriter(std::string_view channel, const SenderOptions& options);
  LaneWriter(const LaneWriter&) = delete;
  LaneWriter& operator=(const LaneWriter&) = delete;
  ~LaneWriter() { close({}); }

  const Geometry& geometry() const { return geometry_; }
  std::uint32_t lane() const { return lane_.index; }

  /// What a record or a block of this size counts against entry_limit().
  std::size_t block_cost(std::size_t bytes) const { return align_up(bytes, page_); }
  std::size_t record_cost(std::size_t bytes) const {
    return bytes <= inline_limit_ ? 0 : block_cost(bytes);
  }

  /// Room for a record, or null if none came in time.
  std::byte* reserve(std::size_t bytes, Deadline& deadline) {
    if (bytes <= inline_limit_ && !reserved_ && !closed_ && is_routine() &&
        try_place(Kind::record, bytes, 0)) {
      return open(Kind::record, only_part, bytes, 0);
    }
    return reserve(bytes, {}, only_part, deadline);
  }

  /// The same, with fewer than max_entry_blocks beside it, given by their `label` and `bytes`.
  std::byte* reserve(std::size_t bytes, std::span<const BlockRef> blocks, Part part,
                     Deadline& deadline);
  std::byte* block(std::size_t nth) const { return pool_.data(refs_[nth].index); }
  bool reserved() const { return reserved_; }

  void commit() {
    if (!reserved_ || origin_.inherited()) refuse_commit();
    publish();
  }
  void discard() noexcept;

  bool mark(Bytes marker, Deadline& deadline);
  /// Leaves the lane with these last words. It never waits.
  void close(Bytes farewell) noexcept;

  /// Throws if the receiver is gone or anyone has stopped this sender.
  void check_peers();
  /// Whether a receiver stopped the channel.
  bool channel_stopped() const { return header_.flags().stopped != 0; }
  /// Whether every receiver has closed, and none before it had read all that was committed.
  bool closed_after_all_read() const;
  /// The records that the slowest receiver has yet to consume.
  std::size_t waiting_records() const;

  void stop() noexcept;

 private:
  // Records leave this much room for markers, joining and leaving; all but leaving leave room for
  // that, even if it has to skip the end of the ring.
  static constexpr std::size_t farewell_room = 2 * max_farewell_bytes;
  static constexpr std::size_t marker_room = 1 * kib;
  static constexpr std::uint64_t marker_slots = 32;

  LaneWriter(std::string_view channel, const SenderOptions& options, Deadline deadline);
  void resume();

  /// Whether nothing has happened that check_peers() should look into.
  bool is_routine() {
    time_ = coarse_now();
    return !ticker_.is_due(time_) && !stopped_.load(std::memory_order_relaxed) &&
           header_.seat_flags.load(std::memory_order_relaxed) == known_flags_ &&
           !origin_.inherited();
  }

  /// Sets `place_` to where an entry would start, and says whether it fits by the cached cursors.
  bool try_place(Kind kind, std::size_t record_bytes, std::size_t blocks) {
    const std::size_t bytes = footprint(record_bytes, blocks);
    const std::size_t before_end = geometry_.ring_bytes - (position_ & lane_.ring_mask);
    const std::size_t skipped = bytes > before_end ? before_end : 0;
    place_ = position_ + static_cast<std::uint32_t>(skipped);
    const std::size_t used = (position_ - oldest_position_) + skipped + bytes;
    const std::uint64_t entries = head_ - oldest_entry_ + 1;
    if (kind != Kind::record) {
      return used + farewell_room <= geometry_.ring_bytes && entries + 1 <= geometry_.slots;
    }
    return used + farewell_room + marker_room <= geometry_.ring_bytes &&
           entries + marker_slots <= geometry_.slots && records_ - oldest_record_ < depth_;
  }

  std::byte* open(Kind kind, Part part, std::size_t record_bytes, std::size_t blocks) {
    body_ = SlotBody{place_, static_cast<std::uint16_t>(record_bytes),
                     static_cast<std::uint8_t>(blocks), kind, part};
    reserved_ = true;
    lane_.control->reserved_since_ns.store(static_cast<std::uint64_t>(time_.count()),
                                           std::memory_order_relaxed);
    return lane_.ring + (place_ & lane_.ring_mask);
  }

  void publish() noexcept {
    bytes_ += body_.record_bytes;
    if (body_.blocks != 0) hand_over_blocks();
    Slot& slot = lane_.slot(head_);
    slot.sequence.store(static_cast<std::uint32_t>(records_), std::memory_order_relaxed);
    slot.body.store(std::bit_cast<std::uint64_t>(body_), std::memory_order_relaxed);
    // The commit. Pairs with the acquire in Lane::committed().
    slot.stamp.store(stamp_of(head_), std::memory_order_release);

    reserved_ = false;
    position_ =
        body_.position + static_cast<std::uint32_t>(footprint(body_.record_bytes, body_.blocks));
    if (body_.ends_record()) ++records_;
    LaneControl& control = *lane_.control;
    // Pairs with the acquire in Lane::head().
    control.head.store(++head_, std::memory_order_release);
    control.records.store(records_, std::memory_order_relaxed);
    control.bytes.store(bytes_, std::memory_order_relaxed);
    control.reserved_since_ns.store(0, std::memory_order_relaxed);

    for (std::uint32_t seat = 0; seat < geometry_.seats; ++seat)
      ringer_.ring(header_.seats[seat].bell);
    if (head_ % 256 == 0) sleeper_.note_progress();
  }

  bool await_room(Kind kind, std::size_t record_bytes, Part part, Deadline& deadline);
  Audience look_at_cursors();
  std::size_t records_after(std::uint64_t entry) const;
  void hand_over_blocks() noexcept;
  void probe_seats();
  void require_idle() const;
  [[noreturn]] void refuse_commit() const;

  Origin origin_;
  Address address_;
  std::shared_ptr<Segment> segment_;
  Geometry geometry_;
  Header& header_;
  Attendance attendance_;
  Lane lane_;
  BlockPool pool_;
  Ringer ringer_;
  Sleeper sleeper_;
  std::size_t page_;
  std::size_t inline_limit_;
  std::uint64_t depth_;

  // What has been committed.
  std::uint64_t head_ = 0;
  std::uint64_t records_ = 0;
  std::uint64_t bytes_ = 0;
  std::uint32_t position_ = 0;

  // The first entry that was unconsumed when the cursors were last looked at.
  std::uint64_t oldest_entry_ = 0;
  std::uint64_t oldest_record_ = 0;
  std::uint32_t oldest_position_ = 0;
  std::uint32_t reading_seats_ = 0;

  // The reservation.
  bool reserved_ = false;
  std::uint32_t place_ = 0;
  SlotBody body_{};
  std::vector<BlockRef> refs_;

  Nanoseconds time_{0};
  Ticker ticker_;
  std::uint64_t known_flags_ = 0;
  std::atomic<bool> stopped_{false};
  bool closed_ = false;
};

}  // namespace ringfeed::detail
