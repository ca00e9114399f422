#pragma once

#include <algorithm>
#include <array>

#include "copy.hpp"
#include "deadline.hpp"

namespace ringfeed::detail {

/// Chooses a CopyMethod by timing real copies. Each method runs a heat, and the winner has the rest
/// of the gigabyte. No rule would do: the winner changes as the cores of a virtual machine move.
class CopyRace {
 public:
  /// The most to copy between two calls of note().
  static constexpr std::size_t most_at_once = 2 * mib;

  CopyMethod method() const { return is_on() ? static_cast<CopyMethod>(heat()) : winner_; }
  /// The first half of a heat only brings the caches to the state that its method leaves them in.
  bool wants_time() const { return is_on() && copied_ % heat_bytes >= heat_bytes / 2; }

  /// `time` matters only if wants_time().
  void note(std::size_t bytes, Nanoseconds time) {
    if (wants_time()) {
      time_lap(bytes, time);
    } else {
      lap_ = {};
    }
    const bool was_on = is_on();
    copied_ += bytes;
    if (was_on && !is_on()) judge();
    if (copied_ >= season_bytes) copied_ = 0;
  }

 private:
  struct Lap {
    std::size_t bytes = 0;
    Nanoseconds time{0};
  };

  static constexpr std::size_t least_lap_bytes = 512 * kib;
  static constexpr std::size_t heat_bytes = 12 * mib;
  static constexpr std::size_t season_bytes = 1 * gib;

  std::size_t heat() const { return copied_ / heat_bytes; }
  bool is_on() const { return heat() < speeds_.size(); }

  // Short copies are added up, as one of them can hide in the CPU's queue of stores.
  void time_lap(std::size_t bytes, Nanoseconds time) {
    lap_ = {lap_.bytes + bytes, lap_.time + time};
    if (lap_.bytes < least_lap_bytes) return;
    // The best, as anything can slow a lap and nothing can hurry it.
    const double speed =
        static_cast<double>(lap_.bytes) / static_cast<double>(lap_.time.count() + 1);
    speeds_[heat()] = std::max(speeds_[heat()], speed);
    lap_ = {};
  }

  void judge() {
    // It leaves the reader to fetch from memory, which its time does not show.
    speeds_[static_cast<std::size_t>(CopyMethod::streaming)] *= 0.75;
    winner_ = static_cast<CopyMethod>(std::ranges::max_element(speeds_) - speeds_.begin());
    speeds_ = {};
  }

  // The first copies go to fresh memory, and would mislead.
  std::size_t copied_ = season_bytes - 64 * mib;
  Lap lap_;
  std::array<double, copy_methods> speeds_{};
  CopyMethod winner_ = CopyMethod::prefetching;
};

}  // namespace ringfeed::detail
