#include "gil_lock.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

namespace ringfeed::python {

void GilLock::queue(detail::Deadline& deadline, const bool* closed, const char* noun) {
  if (holder_ == PyThreadState_Get()) {
    fail(Errc::invalid_argument,
         "the {} is in the middle of a call on this thread; a signal handler may only stop or "
         "close it",
         noun);
  }
  ++threads_;
  bool accepted = false;
  const detail::ScopeExit leave_queue([&] {
    // The holder may have left since this thread stopped looking.
    if (!accepted && --threads_ == 0) offer(false);
  });
  accepted = [&] {
    constexpr detail::Nanoseconds a_while = std::chrono::milliseconds(100);
    const WithoutGil waiting(closed);
    while (!accept_within(std::min(time_left(deadline).duration(), a_while))) {
      if (time_left(deadline) == no_wait) return false;
      detail::WaitHook::call();
    }
    return true;
  }();
  if (!accepted) raise_timeout("another thread was using it until the timeout");
}

void GilLock::offer(bool offered) {
  const std::lock_guard lock(mutex_);
  offered_ = offered;
  changed_.notify_one();
}

bool GilLock::accept_within(detail::Nanoseconds time) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, time, [&] { return offered_; });
  return std::exchange(offered_, false);
}

}  // namespace ringfeed::python
