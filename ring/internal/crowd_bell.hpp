#pragma once

#include "shared_layout.hpp"

namespace ringfeed::detail {

/// A bell for any number of sleepers, of which a ring wakes one. If that one is killed or stopped,
/// the rest look again within `longest_sleep`.
class CrowdBell {
 public:
  explicit CrowdBell(CrowdWord& word) : state_(word.state) {}

  /// Call after publishing.
  bool has_sleepers() const noexcept {
    full_fence();
    return (state_.load(std::memory_order_relaxed) & asleep) != 0;
  }
  void ring() const noexcept {
    if (has_sleepers()) wake_one();
  }
  void ring_all() const noexcept {
    if (has_sleepers()) wake_all();
  }

  /// Spins, then sleeps, until `ready()` or the deadline. Calls `ready` ten times a second at
  /// least.
  template <class Ready>
  bool wait(Ready ready, Deadline& deadline) const {
    if (!deadline.may_wait()) return false;
    const Nanoseconds start = now();
    const Nanoseconds spin_end = start + std::min(spin, deadline.remaining(start));
    while (now() < spin_end) {
      give_way();
      if (ready()) return true;
    }
    while (true) {
      const std::uint32_t state = state_.fetch_or(asleep, std::memory_order_relaxed) | asleep;
      full_fence();
      if (ready()) return true;
      const Nanoseconds remaining = deadline.remaining(now());
      if (remaining <= Nanoseconds::zero()) return false;
      sleep(state, std::min(remaining, longest_sleep));
      if (ready()) return true;
      WaitHook::call();
    }
  }

 private:
  static constexpr std::uint32_t asleep = 1;
  static constexpr Nanoseconds spin = std::chrono::microseconds(30);

  static void give_way() noexcept;
  void wake_one() const noexcept;
  void wake_all() const noexcept;
  void sleep(std::uint32_t state, Nanoseconds duration) const noexcept;

  Atomic32& state_;
};

}  // namespace ringfeed::detail
