#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "inbox.hpp"
#include "ready_flag.hpp"

namespace ringfeed::detail {

/// Keeps a descriptor readable while an inbox has something to give. A futex cannot be polled, so
/// between the application's calls a thread waits on the inbox in its place.
class Lookout {
 public:
  explicit Lookout(Inbox& inbox);
  Lookout(const Lookout&) = delete;
  Lookout& operator=(const Lookout&) = delete;
  ~Lookout();

  int fileno() const noexcept { return flag_.fileno(); }

  /// Takes the inbox back from the thread. Call before any use of it.
  void recall();
  /// Whether the epoch ended, or an error came, while no one was asking.
  bool has_ending() const noexcept { return ended_ || error_; }
  /// Throws that error, or returns whether the epoch ended; and forgets it.
  bool take_ending();
  /// Call when done with the inbox. After an error, what comes next depends on what the
  /// application does about it, so the descriptor just stays readable.
  void resume(bool after_error) noexcept;

 private:
  enum class Duty { idle, watch, quit };

  bool look(Timeout timeout) noexcept;
  void run() noexcept;

  Inbox& inbox_;
  ReadyFlag flag_;
  // Whoever has the inbox has these.
  bool raised_ = false;
  bool ended_ = false;
  std::exception_ptr error_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Duty duty_ = Duty::idle;
  std::thread thread_;
};

}  // namespace ringfeed::detail
