#pragma once

#include <condition_variable>
#include <mutex>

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
  void queue(detail::Deadline& deadline, const bool* closed, const char* noun);
  void offer(bool offered);
  bool accept_within(detail::Nanoseconds time);

  // Under the GIL.
  std::size_t threads_ = 0;  // The holder, and those that wait.
  PyThreadState* holder_ = nullptr;

  // The turn passes to a waiting thread without the GIL, or a busy one would always take it back.
  std::mutex mutex_;
  std::condition_variable changed_;
  bool offered_ = false;
};

}  // namespace ringfeed::python
