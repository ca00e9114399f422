#pragma once

#include "epochs.hpp"

namespace ringfeed::detail {

/// Decides which lane's entry comes next: any that is ready, or in an ordered channel each in turn.
class LanePicker {
 public:
  LanePicker(SeatReader& seat, Epochs& epochs);

  /// From the lane `only`, or any_lane. Null if the time ran out, or if all that was asked for has
  /// settled and has no successor. Throws LaneError for a corrupt lane.
  const FullEntry* next(Deadline& deadline, std::uint32_t only) {
    return epochs_.awaits_replacements() ? next_after_failure(deadline, only)
                                         : choose(deadline, only);
  }
  const FullEntry* peek_now(std::uint32_t only) {
    Deadline at_once(no_wait);
    return seat_.peek(at_once, only);
  }
  /// Whether it would take whatever the seat gives.
  bool takes_any() const { return !is_ordered_ && !epochs_.awaits_replacements(); }

  /// Call before a dataset's last record is consumed.
  void note_dataset(const FullEntry& record) noexcept {
    if (!is_ordered_ || record.lane != turn_) return;
    seat_.seat().turn.store(turn_word(turn_, record.sequence), std::memory_order_relaxed);
    turn_ = lane_after(turn_);
  }
  void restart_turns() noexcept {
    turn_ = 0;
    seat_.seat().turn.store(turn_word(0, std::nullopt), std::memory_order_relaxed);
  }

 private:
  std::uint32_t lane_after(std::uint32_t lane) const {
    return lane + 1 < epochs_.lanes() ? lane + 1 : 0;
  }
  const FullEntry* choose(Deadline& deadline, std::uint32_t only);
  const FullEntry* peek_in_turn(Deadline& deadline);
  const FullEntry* next_after_failure(Deadline& deadline, std::uint32_t only);
  bool old_sender_carries_on(std::uint32_t lane);

  SeatReader& seat_;
  Epochs& epochs_;
  bool is_ordered_;
  std::uint32_t turn_ = 0;
};

}  // namespace ringfeed::detail
