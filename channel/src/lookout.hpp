#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "ready_flag.hpp"
#include "seat_reader.hpp"

namespace ringfeed::detail {

/// Keeps a descriptor readable while an inbox has something to give. A futex cannot be polled, so
/// between the application's calls a thread waits on the inbox in its place.
class Lookout {
 public:
  /// `look` waits on `reader` for something to give, and says whether there is.
  Lookout(SeatReader& reader, std::function<bool(Timeout)> look);
  Lookout(const Lookout&) = delete;
  Lookout& operator=(const Lookout&) = delete;
  ~Lookout();

  int fileno() const noexcept { return flag_.fileno(); }

  /// Takes the inbox back from the thread. Call before any use of it.
  void recall();
  /// Call when done with the inbox. After an error, what comes next depends on what the
  /// application does about it, so the descriptor just stays readable.
  void resume(bool after_error) noexcept;

 private:
  enum class Duty { idle, watch, quit };

  void run() noexcept;

  SeatReader& reader_;
  std::function<bool(Timeout)> look_;
  ReadyFlag flag_;
  bool raised_ = false;  // Whoever has the inbox has this.

  std::mutex mutex_;
  std::condition_variable changed_;
  Duty duty_ = Duty::idle;
  std::thread thread_;
};

}  // namespace ringfeed::detail
