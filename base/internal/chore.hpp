#pragma once

#include <functional>

#include "bytes.hpp"
#include "fork.hpp"

namespace ringfeed::detail {

/// A pool with no more memory than this is not worth a chore.
inline constexpr std::size_t always_kept_bytes = 16 * mib;

/// Tidying that must happen though its owner makes no call, like freeing what a burst left. One
/// thread runs all of a process's chores, once a second, and exists only while there are some.
///
/// Declare it last, so that it has stopped before what it works on is destroyed.
class Chore : boost::noncopyable {
 public:
  /// `work` returns whether to run again. It must not wait for a lock that its owner may hold.
  explicit Chore(std::function<bool()> work) : work_(std::move(work)) {}
  ~Chore() { cancel(); }

  /// If no thread can be started, the chore waits for the next call of this, on any chore.
  void schedule() noexcept;
  /// Returns once it is not running.
  void cancel() noexcept;

 private:
  static void run_all() noexcept;

  Origin origin_;
  std::function<bool()> work_;
  // Under lock_process_tables().
  Chore* next_ = nullptr;
  bool listed_ = false;
  bool wanted_ = false;
  bool running_ = false;
};

}  // namespace ringfeed::detail
