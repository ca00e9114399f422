#pragma once

#include <cstdint>

#include "bell.hpp"
#include "deadline.hpp"

namespace ringfeed::detail {

/// Says when it is time to look whether the other side is alive: about ten times a second.
class ProbeTimer {
 public:
  bool is_due() noexcept {
    const Nanoseconds time = coarse_now();
    if (time != time_) {
      // A flood goes on into the next tick, unless it has thinned or paused.
      records_ = records_ >= 2 * flood && time - time_ <= longest_tick ? flood : 0;
      to_skip_ = 0;
      time_ = time;
    }
    return time >= next_;
  }

  // At millions of records a second, even the coarse clock would be a third of their cost. So in a
  // flood, and only then, it is read for one in 64.

  /// Whether this record is one of the other 63.
  bool skip() noexcept {
    if (to_skip_ == 0) return false;
    --to_skip_;
    return true;
  }
  /// Call for a small record that was not skipped. A look that found none does not count.
  void count_record() noexcept {
    to_skip_ = records_ >= flood ? skipped_in_flood : 0;
    records_ += to_skip_ + 1;
  }
  void skip_no_more() noexcept { to_skip_ = 0; }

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
