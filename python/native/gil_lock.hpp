#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "waiting.hpp"

namespace ringfeed::python {

/// A lock for threads that have the GIL, which they may give up while they hold it. Uncontended, it
/// takes no atomic operation: one after a commit would stall until the receiver's core had given up
/// the record's cache lines.
class GilLock {
 public:
  /// A wait raises TimeoutError, or as one in WithoutGil(closed) does. `noun` is for messages.
  void take(detail::Deadline& deadline, const bool* closed, const char* noun) {
    if (threads_ == 0) {
      threads_ = 1;
    } else {
      queue(deadline, closed, noun);
    }
    holder_ = PyThreadState_Get();
  }

  void give_up() {
    holder_ = nullptr;
    if (--threads_ != 0) offer(true);
  }

 private:
  void queue(detail::Deadline& deadline, const bool* closed, const char* noun) {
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

  void offer(bool offered) {
    const std::lock_guard lock(mutex_);
    offered_ = offered;
    changed_.notify_one();
  }

  bool accept_within(detail::Nanoseconds time) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, time, [&] { return offered_; });
    return std::exchange(offered_, false);
  }

  // Under the GIL.
  std::size_t threads_ = 0;  // The holder, and those that wait.
  PyThreadState* holder_ = nullptr;

  // The turn passes to a waiting thread without the GIL, or a busy one would always take it back.
  std::mutex mutex_;
  std::condition_variable changed_;
  bool offered_ = false;
};

}  // namespace ringfeed::python
