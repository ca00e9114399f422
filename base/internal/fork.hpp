// What keeps a process sound across fork().
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <mutex>

#include <boost/core/noncopyable.hpp>

namespace ringfeed::detail {

/// Takes the one mutex over ringfeed's process-wide tables. fork() takes it too, so a child never
/// inherits it locked or a table half changed.
[[nodiscard]] std::unique_lock<std::mutex> lock_process_tables();

/// Registers these handlers, the first time. Unlike a function's static, pthread_once survives a
/// fork in the middle of its first call.
template <void (*before)(), void (*in_parent)(), void (*in_child)()>
void at_fork() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] { pthread_atfork(before, in_parent, in_child); });
}

/// Remembers which process made an object, so that a copy inherited by fork can do nothing.
class Origin {
 public:
  Origin() { at_fork<nullptr, nullptr, count_fork>(); }

  bool inherited() const noexcept { return made_at_ != forks.load(std::memory_order_relaxed); }

  /// Throws if inherited. `what` names the object, as in "Sender".
  void require(const char* what) const {
    if (inherited()) refuse(what);
  }

 private:
  static void count_fork() { forks.fetch_add(1, std::memory_order_relaxed); }
  [[noreturn]] static void refuse(const char* what);

  // How many forks lie between the first process and this one: getpid() without the system call.
  static inline std::atomic<std::uint32_t> forks{0};
  std::uint32_t made_at_ = forks.load(std::memory_order_relaxed);
};

}  // namespace ringfeed::detail
