#pragma once

#include <cstdint>

#include "bell.hpp"
#include "deadline.hpp"

namespace ringfeed::detail {

/// Says when it is time to look whether the other side is alive: about ten times a second.
class Ticker {
 public:
  bool is_due() noexcept {
    const Nanoseconds time = coarse_now();
    // A flood goes on into the next tick, unless it has thinned or paused.
    if (time != time_) {
      records_ = records_ >= 2 * flood && time - time_ <= longest_tick ? flood : 0;
    }
    time_ = time;
    to_skip_ = records_ >= flood ? skipped_in_flood : 0;
    records_ += to_skip_ + 1;
    return time >= next_;
  }

  /// The same for each small record. At millions a second, even the coarse clock would be a third
  /// of their cost, so only then it is read for one in 64.
  bool is_due_for_record() noexcept { return !skip() && is_due(); }
  /// Whether this record is one of the other 63.
  bool skip() noexcept {
    if (to_skip_ == 0) return false;
    --to_skip_;
    return true;
  }

  /// A little short of the longest sleep, as the coarse clock may be a tick behind.
  void restart(int sleeps = 1) noexcept {
    next_ = time_ + longest_sleep * sleeps - longest_sleep / 10;
  }

  /// When the clock was last read.
  Nanoseconds time() const noexcept { return time_; }

 private:
  static constexpr std::uint32_t flood = 1024;  // Records within one tick of the clock.
  static constexpr Nanoseconds longest_tick = std::chrono::milliseconds(10);
  static constexpr std::uint32_t skipped_in_flood = 63;

  Nanoseconds time_{0};
  Nanoseconds next_{0};
  std::uint32_t records_ = 0;
  std::uint32_t to_skip_ = 0;
};

}  // namespace ringfeed::detail
