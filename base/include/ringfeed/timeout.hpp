// How long a call may wait, and what it returns when nothing has gone wrong.
//
//     if (receiver.receive(batch, std::chrono::seconds(2)) == Status::empty) std::puts("slow");
#pragma once

#include <chrono>

namespace ringfeed {

/// The outcomes of a call that are not faults.
enum class Status {
  ok,
  full,   ///< No room came within the timeout. Nothing was sent.
  empty,  ///< Nothing arrived within the timeout.
  end,    ///< Every sender finished: the epoch is over.
};

/// How long a call may wait: any std::chrono duration, `no_wait` or `forever`.
class Timeout {
 public:
  template <class Rep, class Period>
  constexpr Timeout(std::chrono::duration<Rep, Period> duration) {
    const double seconds = std::chrono::duration<double>(duration).count();
    if (seconds >= longest_seconds) {
      duration_ = std::chrono::nanoseconds::max();
    } else if (seconds > 0) {
      duration_ = std::chrono::ceil<std::chrono::nanoseconds>(duration);
    }
  }

  constexpr std::chrono::nanoseconds duration() const { return duration_; }
  constexpr bool operator==(const Timeout&) const = default;

 private:
  // A century. Anything longer is forever, so that adding it to a clock cannot overflow.
  static constexpr double longest_seconds = 3.2e9;

  std::chrono::nanoseconds duration_{0};
};

/// A call with this returns at once.
inline constexpr Timeout no_wait = std::chrono::nanoseconds::zero();
/// A call with this has no time limit.
inline constexpr Timeout forever = std::chrono::nanoseconds::max();

}  // namespace ringfeed
