#pragma once

#include <chrono>
#include <ctime>
#include <utility>

#include <boost/core/noncopyable.hpp>
#include <ringfeed/timeout.hpp>

namespace ringfeed::detail {

using Nanoseconds = std::chrono::nanoseconds;

inline Nanoseconds read_clock(clockid_t clock) noexcept {
  timespec time;
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + Nanoseconds(time.tv_nsec);
}

inline Nanoseconds now() noexcept { return read_clock(CLOCK_MONOTONIC); }

/// now() as of the last timer tick: a few milliseconds stale, and cheap enough for every record.
inline Nanoseconds coarse_now() noexcept { return read_clock(CLOCK_MONOTONIC_COARSE); }

/// A Timeout shared by all the waits of one call. It starts to run at the first of them, so a call
/// that does not wait reads no clock.
class Deadline {
 public:
  explicit Deadline(Timeout timeout) noexcept : timeout_(timeout) {}

  bool may_wait() const noexcept { return timeout_ != no_wait; }

  /// The time left at `time`; zero or less once it has run out.
  Nanoseconds remaining(Nanoseconds time) noexcept {
    if (timeout_ == forever) return Nanoseconds::max();
    if (end_ == Nanoseconds::zero()) end_ = time + timeout_.duration();
    return end_ - time;
  }

 private:
  Timeout timeout_;
  Nanoseconds end_{0};
};

/// While it lasts, a wait on this thread that wakes with nothing to show calls `hook`: after a
/// signal, and ten times a second. The hook may throw, which ends the call as a timeout would.
class WaitHook : boost::noncopyable {
 public:
  using Function = void (*)();

  explicit WaitHook(Function hook) noexcept : outer_(std::exchange(current, hook)) {}
  ~WaitHook() { current = outer_; }

  static void call() {
    if (current != nullptr) current();
  }

 private:
  static inline thread_local Function current = nullptr;
  Function outer_;
};

}  // namespace ringfeed::detail
