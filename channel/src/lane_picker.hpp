#pragma once

#include "epochs.hpp"

namespace ringfeed::detail {

/// Decides which lane's entry comes next: any that is ready, or in an ordered channel each in turn.
class LanePicker {
 public:
  // After a takeover, the last dataset's lane has the turn again if that dataset is to be repeated.
  LanePicker(SeatReader& seat, Epochs& epochs)
      : seat_(seat), epochs_(epochs), is_ordered_(seat.geometry().ordered != 0) {
    const std::uint32_t last = seat.seat().turn.load(std::memory_order_relaxed);
    for (std::uint32_t lane = 0; lane < seat.inherited().size(); ++lane) {
      if (last == turn_word(lane, seat.inherited()[lane].records)) turn_ = lane;
      if (last == turn_word(lane, seat.inherited()[lane].records - 1)) turn_ = lane_after(lane);
    }
  }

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
    show_turn(turn_word(turn_, record.sequence));
    turn_ = lane_after(turn_);
  }
  void restart_turns() noexcept {
    turn_ = 0;
    show_turn(turn_word(0, std::nullopt));
  }

 private:
  // Pairs with the acquire in Newcomer::copy_place().
  void show_turn(std::uint32_t word) noexcept {
    seat_.seat().turn.store(word, std::memory_order_release);
  }
  std::uint32_t lane_after(std::uint32_t lane) const {
    return lane + 1 < epochs_.lanes() ? lane + 1 : 0;
  }
  const FullEntry* choose(Deadline& deadline, std::uint32_t only) {
    // All that a settled lane can give is a successor's joining, which keeps the epoch open.
    if (epochs_.all_settled()) return peek_now(any_lane);
    if (only != any_lane && epochs_.is_settled(only)) return peek_now(only);

    const bool takes_turns = is_ordered_ && only == any_lane;
    const FullEntry* entry = takes_turns ? peek_in_turn(deadline) : seat_.peek(deadline, only);
    if (entry != nullptr) return entry;
    if (!seat_.stopped()) {
      seat_.require_reachable(takes_turns ? turn_ : only);
      return nullptr;
    }
    // The lane whose turn it is will send no more, so the others need not wait for it.
    entry = peek_now(only);
    if (entry == nullptr) seat_.fail_stopped();
    return entry;
  }

  const FullEntry* peek_in_turn(Deadline& deadline) {
    for (; epochs_.is_settled(turn_); turn_ = lane_after(turn_)) {
      if (const FullEntry* const successor = peek_now(turn_)) return successor;
    }
    return seat_.peek(deadline, turn_);
  }

  // A lane that failed in an earlier epoch is awaited like any other, as each epoch may have new
  // senders. But if an old one carries on, they do not, and waiting for that lane would be a hang.
  [[gnu::noinline]] const FullEntry* next_after_failure(Deadline& deadline, std::uint32_t only) {
    while (true) {
      bool carries_on = false;
      for (std::uint32_t lane = 0; lane < epochs_.lanes(); ++lane)
        carries_on |= old_sender_carries_on(lane);
      epochs_.review_replacements(carries_on);
      if (deadline.remaining(now()) <= longest_sleep || !epochs_.awaits_replacements())
        return choose(deadline, only);

      Deadline a_while(longest_sleep);
      const FullEntry* const entry = choose(a_while, only);
      if (entry != nullptr || seat_.interrupted() || (only != any_lane && epochs_.is_settled(only)))
        return entry;
    }
  }

  bool old_sender_carries_on(std::uint32_t lane) {
    using enum ring::Entry::Kind;
    const EpochNotes notes = epochs_.notes_on(lane);
    if (!notes.finished_last_epoch) return false;
    if (notes.has_begun || epochs_.has_finished(lane)) return true;
    const FullEntry* const entry = peek_now(lane);
    return entry != nullptr && (entry->kind == record || entry->kind == marker);
  }

  SeatReader& seat_;
  Epochs& epochs_;
  bool is_ordered_;
  std::uint32_t turn_ = 0;
};

}  // namespace ringfeed::detail
