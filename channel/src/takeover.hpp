#pragma once

#include "epochs.hpp"

namespace ringfeed::detail {

/// Lets the receiver of a named channel be killed at any instruction, and another go on. What the
/// application is given stays after its lane's bookmark until the application comes back for more,
/// so a successor repeats it. What cannot stay there, the successor reports as lost.
class Takeover : boost::noncopyable {
 public:
  Takeover(SeatReader& seat, const Epochs& epochs);
  /// The blocks that a successor would read are about to be given back.
  ~Takeover() { seat_.rule_out_successor(); }

  // ---- For the receiver that may die. Without bookmarks, these only pop. ----

  bool is_possible() const { return is_possible_; }
  /// Pops the seat's current entry, which is `record`.
  void pop(const FullEntry& record) noexcept { is_possible_ ? pop_and_hold(record) : seat_.pop(); }
  /// Call after popping an entry that the application is not told of.
  void pass_event(std::uint32_t lane) noexcept;
  /// Has the next settle() move this lane's bookmark, as the application is being told of
  /// something.
  void hold(std::uint32_t lane) noexcept;
  void hold_end_of_epoch() noexcept;
  /// The application is done with all that it was given.
  void settle() noexcept {
    if (!held_.empty()) move_bookmarks();
  }

  /// For a flood of small records of one size: settle(), and what pop() does besides popping.
  /// Returns false, and does nothing, unless the last record is all that is held.
  [[gnu::always_inline]] bool hold_in_place_of_last(const FullEntry& record) noexcept {
    Held& held = lanes_[record.lane];
    LaneReader& reader = *seat_.lane(record.lane);
    if (held_.size() != 1 || held.entries != 1 || held.events != 0 || holds_end_of_epoch_ ||
        held.ring_bytes != footprint(record.bytes.size(), 1) || !blocks_.empty() ||
        reader.first_lost()) [[unlikely]] {
      return false;
    }
    reader.save(bookmark_of(record.lane));
    held.first_dataset = record.sequence;
    return true;
  }

  // ---- For its successor ----

  bool may_have_lost_some() const { return may_have_lost_some_; }
  /// Throws DatasetLost for the next that the dead receiver consumed and may not have used, if any.
  [[gnu::noinline]] void report_lost(std::uint32_t only);
  /// Whether `record` is the last slice of a dataset whose first slices went with the dead
  /// receiver.
  bool ends_lost_dataset(const FullEntry& record) noexcept {
    return !may_lack_first_slice_.empty() && record.part != middle_part &&
           std::exchange(may_lack_first_slice_[record.lane], 0) != 0 && record.part == last_part;
  }
  [[noreturn, gnu::noinline]] void fail_lost(std::uint32_t lane, std::uint64_t sequence) const;

 private:
  struct Held {
    bool listed = false;
    std::uint8_t events = 0;
    std::optional<std::uint64_t> first_dataset{};
    // Of the datasets that are after the bookmark.
    std::size_t ring_bytes = 0;
    std::size_t entries = 0;
    std::uint64_t reported_lost = 0;
  };
  struct HeldBlock {
    std::uint32_t lane;
    StorageRef lease;
  };

  [[gnu::noinline]] void pop_and_hold(const FullEntry& record) noexcept;
  [[gnu::noinline]] void move_bookmarks() noexcept;
  bool keep_for_repeat(const FullEntry& record) noexcept;
  Bookmark bookmark_of(std::uint32_t lane) const noexcept {
    return seat_.lane(lane)->here(std::bit_cast<std::uint8_t>(epochs_.notes_on(lane)));
  }
  void save_unused(std::uint32_t lane) noexcept;
  void forget_lost(std::uint32_t lane) noexcept;
  void save_all_at_once() noexcept;

  SeatReader& seat_;
  const Epochs& epochs_;
  bool is_possible_;
  bool holds_end_of_epoch_ = false;
  bool may_have_lost_some_;
  std::vector<std::uint8_t> may_lack_first_slice_;  // By lane, after a takeover.
  std::vector<Held> lanes_;
  std::vector<std::uint32_t> held_;
  std::vector<HeldBlock> blocks_;  // No block may be reused while the bookmark is before it.
  std::vector<EntryBlock> passing_;
};

}  // namespace ringfeed::detail
