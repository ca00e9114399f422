#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "../src/probe_timer.hpp"
#include "../src/seat_claim.hpp"
#include "lane_reader.hpp"

namespace ringfeed::detail {

inline constexpr std::uint32_t any_lane = ~0U;

/// The receiver in one seat: it finds the lanes, takes them in turn, and waits for them.
class SeatReader : boost::noncopyable {
 public:
  SeatReader(std::string_view name, const Settings& settings);
  ~SeatReader() { close(); }

  const Geometry& geometry() const { return geometry_; }
  const std::string& handle() const { return handle_; }
  const std::string& label() const { return claim_.segment->label(); }
  Seat& seat() const { return header_.seats[claim_.seat]; }

  /// Whether it must keep a bookmark in each lane, for a successor.
  bool keeps_bookmarks() const { return keeps_bookmarks_; }
  /// The bookmarks that it took over, or its guide's place, by lane; or none.
  const std::vector<Bookmark>& inherited() const { return claim_.inherited; }
  void rule_out_successor() noexcept;

  /// Whether it took a broadcast's seat that another receiver had left.
  bool is_late() const { return !claim_.missed.empty(); }
  /// The records of all lanes that came before that.
  std::uint64_t missed_records() const noexcept;
  /// Whether the current entry did.
  bool current_is_missed() const { return current_->is_catching_up(); }

  /// Keep the result while consuming anything but a record. In a broadcast it then shows newcomers
  /// where this seat is, with `notes_on(lane)`.
  template <class Notes>
  [[nodiscard]] auto changing_place(Notes notes_on) noexcept {
    if (geometry_.seats > 1) seat().begin_change();
    return ScopeExit([this, notes_on] {
      if (geometry_.seats == 1) return;
      for (LaneReader* reader : found_)
        reader->show(std::bit_cast<std::uint8_t>(notes_on(reader->index())));
      seat().end_change();
    });
  }

  /// The next entry of any lane that is not paused, or of the lane `only`. Null if none came in
  /// time, or if there is none and the channel is stopped() or interrupted(), or none can come.
  const FullEntry* peek(Deadline& deadline, std::uint32_t only = any_lane) {
    if (origin_.inherited() || closed_) refuse();
    if (flooding_ != nullptr && current_ == nullptr) turn_ = active_.size();  // It had its turn.
    current_ = flooding_ = nullptr;
    const bool skipped = probe_timer_.skip();
    if (!skipped && probe_timer_.is_due()) probe();
    LaneReader* reader = find(only);
    if (reader == nullptr) reader = await(deadline, only);
    if (reader == nullptr) return nullptr;
    const FullEntry& entry = reader->front();
    current_ = reader;
    watch_for_flood(only, skipped);
    return &entry;
  }

  /// The entry that peek() last gave, until it is popped.
  const FullEntry* current() const {
    return current_ != nullptr && !origin_.inherited() ? &current_->loaded() : nullptr;
  }

  /// Lets the other lanes go before the current entry.
  void pass() noexcept {
    if (turn_ < active_.size() && active_[turn_] == current_) ++turn_;
    ++turns_;
  }

  void pop() noexcept {
    assert(current_ != nullptr);
    pass();
    std::exchange(current_, nullptr)->pop();
    if (turns_ % 256 == 0) sleeper_.note_progress();
  }

  /// Null until a sender has used the lane, and peek() or find_lanes() has noticed.
  LaneReader* lane(std::uint32_t index) const { return lanes_[index].get(); }
  const std::vector<LaneReader*>& find_lanes();

  void close() noexcept;
  /// Makes close() look like this process's death. Call it before dropping any lease.
  void abandon() noexcept;
  /// Once this is true, a peek() that finds nothing shows that all was delivered.
  bool stopped() const { return header_.flags().stopped != 0; }
  [[noreturn]] void fail_stopped() const;
  /// Call after a peek() that found nothing. Throws if that is for want of a name to join by.
  void require_reachable(std::uint32_t only) const;
  bool interrupted() const { return interrupted_.load(std::memory_order_relaxed); }

  // These two may be called from any thread, and from a signal handler.
  void stop() noexcept;
  /// While this is set, peek() does not wait.
  void set_interrupted(bool interrupted) noexcept;

 private:
  friend struct FastPath;

  void watch_for_flood(std::uint32_t only, bool skipped_clock) noexcept {
    if (!current_->holds_small_record() || current_is_missed()) return probe_timer_.skip_no_more();
    if (!skipped_clock) probe_timer_.count_record();
    if (only == any_lane && active_.size() <= 1) flooding_ = current_;
  }

  LaneReader* find(std::uint32_t only) {
    if (only == any_lane && geometry_.lanes > 1) return find_fairly();
    LaneReader* const reader = lane(only == any_lane ? 0 : only);
    return reader != nullptr && reader->ready() ? reader : nullptr;
  }

  void add_lane(std::uint32_t index);
  LaneReader* find_fairly();
  LaneReader* await(Deadline& deadline, std::uint32_t only);
  void probe();
  bool is_cut_off(std::uint32_t only) const;
  void ring_senders() const noexcept;
  void free_idle_blocks() noexcept;
  void leave_seat_vacant() noexcept;
  [[noreturn]] void refuse() const;

  Origin origin_;
  Address address_;
  SeatClaim claim_;
  Geometry geometry_;
  Header& header_;
  std::string handle_;
  bool keeps_bookmarks_;
  Ringer ringer_;
  Sleeper sleeper_;
  ProbeTimer probe_timer_;

  std::vector<std::unique_ptr<LaneReader>> lanes_;  // By index.
  std::vector<LaneReader*> found_;
  std::array<std::uint64_t, max_lanes / 64> found_bits_{};

  // The lanes that were ready when all were last swept. A round takes one entry from each.
  std::vector<LaneReader*> active_;
  std::size_t turn_ = 0;
  std::uint64_t turns_ = 0;
  std::uint64_t turns_at_sweep_ = 0;
  std::uint64_t turns_at_wait_ = 0;
  LaneReader* current_ = nullptr;
  LaneReader* flooding_ = nullptr;  // It alone was ready at the last peek(), with a small record.

  std::atomic<bool> interrupted_{false};
  mutable std::optional<bool> name_was_removed_ = false;
  bool closed_ = false;
  bool abandoned_ = false;
};

}  // namespace ringfeed::detail
