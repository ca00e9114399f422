#pragma once

#include <optional>
#include <string>
#include <vector>

#include <ringfeed/receiver.hpp>

#include "assembly.hpp"
#include "ledger.hpp"
#include "seat_reader.hpp"

namespace ringfeed::detail {

/// Decides which lane's record comes next, and turns all other entries into epochs and errors.
class Inbox final : Ledger::Source {
 public:
  /// Only a user that takes each dataset as the application asks, and calls settle() when it asks
  /// again, can be taken over from: one that prefetches has consumed what no one has seen.
  enum class Pace { prefetching, on_demand };

  Inbox(std::string_view name, const ReceiverOptions& options, Pace pace = Pace::prefetching);

  /// Makes its destruction look like this process's death, if the channel can have a successor.
  void leave_to_successor() noexcept {
    if (ledger_ && !reader_.stopped()) reader_.abandon();
  }

  SeatReader& reader() { return reader_; }
  const SeatReader& reader() const { return reader_; }

  void check_lane(std::uint32_t lane) const;

  /// From the lane `only`, or any_lane. Returns `ok` with `record` set, `empty` or `end`. The
  /// record stays the next until pop().
  Status next(Deadline& deadline, std::uint32_t only, const FullEntry*& record);

  /// In a flood of small records from one lane, settles and gives the next of them. Otherwise null.
  /// The first came through next(), and anything that needs that again would end the flood.
  const FullEntry* next_quickly(Timeout timeout) noexcept {
    if (ordered_ || has_old_failures_) return nullptr;
    const FullEntry* record = reader_.peek_quickly();
    if (record == nullptr && reader_.await_answer(timeout)) record = reader_.peek_quickly();
    if (record != nullptr && ledger_) ledger_->settle();
    return record;
  }
  void pop_quickly(const FullEntry& record) noexcept {
    if (ledger_ || !reader_.pop_quickly()) consume(record);
  }

  void pop(const FullEntry& record) noexcept {
    if ((record.part & last_part) != 0) {
      lanes_[record.lane].assembly.reset();
      if (record.lane == turn_) pass_turn(record);
    }
    consume(record);
  }

  /// The application is done with all that it was given, so a successor need not repeat it.
  void settle() noexcept {
    if (ledger_) ledger_->settle();
    end_is_held_ = false;
  }

  /// The sliced dataset under way in `lane`. Resetting it skips the rest of that.
  Assembly& assembly(std::uint32_t lane) { return lanes_[lane].assembly; }

  std::size_t size();
  std::size_t waiting_entries();
  std::size_t clear();
  ReceiverStats stats() const noexcept;

 private:
  struct Failure {
    Errc code;
    std::string detail;  // The sender's reason, or what is corrupt.
  };

  /// What the current epoch has had of a lane. A finished one has its end marker next, unread.
  enum class Standing { awaited, finished, failed };

  struct LaneState {
    explicit LaneState(std::size_t max_dataset) : assembly(max_dataset) {}

    Standing standing = Standing::awaited;
    bool midway = false;  // Its sender has joined, or sent a whole dataset, since it last finished.
    bool veteran = false;   // Its sender finished the epoch before this one.
    bool headless = false;  // Its next slices may be of a dataset that a dead receiver began.
    std::optional<Failure> failure;  // Until a successor joins.
    Assembly assembly;
  };

  std::uint32_t lane_after(std::uint32_t lane) const {
    return lane + 1 < lanes_.size() ? lane + 1 : 0;
  }
  bool is_settled(std::uint32_t lane) const { return lanes_[lane].standing != Standing::awaited; }
  bool epoch_is_settled() const { return settled_ == lanes_.size(); }

  [[gnu::noinline]] void consume(const FullEntry& record) noexcept {
    if (ledger_) {
      ledger_->pop_record(record);
    } else {
      reader_.pop();
    }
  }

  void pass_turn(const FullEntry& record) noexcept {
    if (ordered_) note_turn(record.lane, record.sequence);
    turn_ = lane_after(turn_);
  }

  const FullEntry* peek(Deadline& deadline, std::uint32_t only) {
    try {
      return reader_.peek(deadline, only);
    } catch (const LaneError& corruption) {
      note_corruption(corruption);
    }
  }

  const FullEntry* peek_now(std::uint32_t only) {
    Deadline at_once(no_wait);
    return peek(at_once, only);
  }

  [[noreturn]] void note_corruption(const LaneError& error) {
    note_failure(error.lane(), {error.code(), error.what()});
  }

  Ledger::Notes notes_on(std::uint32_t index) const noexcept override;
  void note_turn(std::uint32_t lane, std::optional<std::uint64_t> sequence) noexcept;
  void inherit(const std::vector<Bookmark>& bookmarks);
  void report_owed(std::uint32_t only);
  void check_head(const FullEntry& record);
  [[noreturn]] void report_lost(std::uint32_t lane, std::uint64_t sequence) const;

  const FullEntry* choose(Deadline& deadline, std::uint32_t only);
  const FullEntry* choose_after_failure(Deadline& deadline, std::uint32_t only);
  bool carries_on(std::uint32_t index);
  const FullEntry* peek_in_turn(Deadline& deadline);
  const std::vector<LaneReader*>& find_lanes();
  bool note_event(const FullEntry& entry);
  std::optional<Failure> failure_in(const FullEntry& entry) const;
  void set_standing(std::uint32_t lane, Standing standing);
  [[noreturn]] void note_failure(std::uint32_t lane, Failure failure);
  [[noreturn]] void report(std::uint32_t lane, bool ends_epoch) const;
  Status end_epoch();

  SeatReader reader_;
  bool fixed_senders_;  // If not, there are no epochs, and every lane is always awaited.
  bool ordered_;
  std::vector<LaneState> lanes_;
  std::size_t settled_ = 0;
  bool has_old_failures_ = false;
  std::uint32_t turn_ = 0;
  std::optional<Ledger> ledger_;  // If it may have a successor.
  bool may_owe_ = false;          // Whether some datasets may have yet to be reported as lost.
  bool end_is_held_ = false;
};

}  // namespace ringfeed::detail
