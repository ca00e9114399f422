#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "dataset_reader.hpp"
#include "ready_flag.hpp"

namespace ringfeed::detail {

/// Keeps a descriptor readable while a reader has something to give. A futex cannot be polled, so
/// between the application's calls a thread waits on the reader in its place.
class PollThread {
 public:
  /// `look` waits on `reader` for something to give, and says whether there is.
  PollThread(DatasetReader& reader, std::function<bool(Timeout)> look);
  PollThread(const PollThread&) = delete;
  PollThread& operator=(const PollThread&) = delete;
  ~PollThread();

  int fileno() const noexcept { return flag_.fileno(); }

  /// Takes the reader back from the thread. Call before any use of it.
  void recall();
  /// Call when done with the reader. After an error, what comes next depends on what the
  /// application does about it, so the descriptor just stays readable.
  void resume(bool after_error) noexcept;

 private:
  enum class Duty { idle, watch, quit };

  void run() noexcept;

  DatasetReader& reader_;
  std::function<bool(Timeout)> look_;
  ReadyFlag flag_;
  bool raised_ = false;  // Whoever has the reader has this.

  std::mutex mutex_;
  std::condition_variable changed_;
  Duty duty_ = Duty::idle;
  std::thread thread_;
};

}  // namespace ringfeed::detail
