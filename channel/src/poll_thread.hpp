#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include <ringfeed/timeout.hpp>

#include "ready_flag.hpp"
#include "system.hpp"

namespace ringfeed::detail {

/// Keeps a descriptor readable while a reader has something to give. A futex cannot be polled, so
/// between the application's calls a thread waits on the reader in its place.
class PollThread : boost::noncopyable {
 public:
  /// `look` waits on the reader for something to give, and says whether there is. It does not wait
  /// while interrupted.
  PollThread(std::function<void(bool)> set_interrupted, std::function<bool(Timeout)> look)
      : set_interrupted_(std::move(set_interrupted)),
        look_(std::move(look)),
        thread_([this] { run(); }) {
    resume(false);
  }

  ~PollThread() {
    recall();
    {
      const std::lock_guard lock(mutex_);
      duty_ = Duty::quit;
    }
    changed_.notify_all();
    thread_.join();
  }

  int fileno() const noexcept { return flag_.fileno(); }

  /// Takes the reader back from the thread. Call before any use of it.
  void recall() {
    std::unique_lock lock(mutex_);
    if (duty_ != Duty::watch) return;
    set_interrupted_(true);
    changed_.wait(lock, [&] { return duty_ != Duty::watch; });
    set_interrupted_(false);
  }

  /// Call when done with the reader. After an error, what comes next depends on what the
  /// application does about it, so the descriptor just stays readable.
  void resume(bool after_error) noexcept {
    if (after_error || look_(no_wait)) {
      if (!std::exchange(raised_, true)) flag_.raise();
      return;
    }
    if (std::exchange(raised_, false)) flag_.lower();
    {
      const std::lock_guard lock(mutex_);
      duty_ = Duty::watch;
    }
    changed_.notify_all();
  }

 private:
  enum class Duty { idle, watch, quit };

  void run() noexcept {
    enter_own_thread("ringfeed-poll");
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return duty_ != Duty::idle; });
      if (duty_ == Duty::quit) return;
      lock.unlock();
      raised_ = look_(forever);
      if (raised_) flag_.raise();
      lock.lock();
      duty_ = Duty::idle;
      changed_.notify_all();
    }
  }

  std::function<void(bool)> set_interrupted_;
  std::function<bool(Timeout)> look_;
  ReadyFlag flag_;
  bool raised_ = false;  // Whoever has the reader has this.

  std::mutex mutex_;
  std::condition_variable changed_;
  Duty duty_ = Duty::idle;
  std::thread thread_;
};

}  // namespace ringfeed::detail
