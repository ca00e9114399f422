#pragma once

#include "seat_reader.hpp"

namespace ringfeed::detail {

/// What the current epoch has had of each lane, and so whether and how it ends. A lane is settled
/// once it has finished or failed. It only keeps count, and reads no lane.
class Epochs {
 public:
  struct Failure {
    Errc code;
    std::string detail;  // The sender's reason, or what is corrupt.
  };

  /// Starts from the seat's inherited bookmarks, if it has any.
  explicit Epochs(const SeatReader& seat);

  /// Without a fixed number of senders there are none, and no lane is ever settled.
  bool exist() const { return exist_; }
  std::uint32_t lanes() const { return static_cast<std::uint32_t>(lanes_.size()); }
  bool is_settled(std::uint32_t lane) const { return lanes_[lane].progress != Progress::awaited; }
  bool has_finished(std::uint32_t lane) const {
    return lanes_[lane].progress == Progress::finished;
  }
  bool all_settled() const { return settled_ == lanes_.size(); }
  bool all_corrupt() const { return std::ranges::all_of(lanes_, &LaneState::is_corrupt); }
  EpochNotes notes_on(std::uint32_t index) const noexcept;

  void note_dataset(std::uint32_t lane) { lanes_[lane].has_begun = true; }
  /// For any entry but a record.
  void note_event(std::uint32_t lane, ring::Entry::Kind kind);
  void note_finish(std::uint32_t lane) { set_progress(lane, Progress::finished); }
  void note_failure(std::uint32_t lane, Failure failure);

  /// The failure that `entry` tells of, if any.
  std::optional<Failure> failure_in(const FullEntry& entry) const;
  [[noreturn]] void report_failure(std::uint32_t lane, bool ends_epoch) const;

  /// Call when all are settled. Returns the first lane that failed in the epoch that so ends.
  std::optional<std::uint32_t> begin_next();

  /// Whether a lane that failed in an earlier epoch is awaited, in the hope of a new sender.
  bool awaits_replacements() const { return awaits_replacements_; }
  /// With `give_up`, such lanes count as failed in this epoch too.
  void review_replacements(bool give_up);

 private:
  enum class Progress { awaited, finished, failed };

  struct LaneState {
    Progress progress = Progress::awaited;
    bool has_begun = false;  // Its sender has joined, or sent a dataset, since it last finished.
    bool finished_last_epoch = false;  // And its sender has not left since.
    std::optional<Failure> failure;    // Until a successor joins.

    bool is_corrupt() const { return failure && failure->code == Errc::corrupt_segment; }
  };

  void set_progress(std::uint32_t lane, Progress progress);

  const SeatReader& seat_;
  bool exist_;
  std::vector<LaneState> lanes_;
  std::size_t settled_ = 0;
  bool awaits_replacements_ = false;
};

inline EpochNotes Epochs::notes_on(std::uint32_t index) const noexcept {
  const LaneState& lane = lanes_[index];
  const bool died = lane.failure && lane.failure->code == Errc::sender_died;
  const bool aborted = lane.failure && lane.failure->code == Errc::sender_aborted;
  return {.has_begun = lane.has_begun,
          .finished_last_epoch = lane.finished_last_epoch,
          .died = died,
          .aborted = aborted,
          .spoils_epoch = (died || aborted) && lane.progress == Progress::failed};
}

}  // namespace ringfeed::detail
