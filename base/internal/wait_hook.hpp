#pragma once

#include <utility>

namespace ringfeed::detail {

/// While it lasts, a wait on this thread that wakes with nothing to show calls `hook`: after a
/// signal, and ten times a second. The hook may throw, which ends the call as a timeout would.
class WaitHook {
 public:
  using Function = void (*)();

  explicit WaitHook(Function hook) noexcept : outer_(std::exchange(current, hook)) {}
  WaitHook(const WaitHook&) = delete;
  WaitHook& operator=(const WaitHook&) = delete;
  ~WaitHook() { current = outer_; }

  static void call() {
    if (current != nullptr) current();
  }

 private:
  static inline thread_local Function current = nullptr;
  Function outer_;
};

}  // namespace ringfeed::detail
