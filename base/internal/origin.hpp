#pragma once

#include <atomic>
#include <cstdint>

namespace ringfeed::detail {

/// Remembers which process made an object, so that a copy inherited by fork can do nothing.
class Origin {
 public:
  Origin();

  bool inherited() const noexcept { return made_at_ != forks.load(std::memory_order_relaxed); }

  /// Throws if inherited. `what` names the object, as in "Sender".
  void require(const char* what) const {
    if (inherited()) refuse(what);
  }

 private:
  [[noreturn]] static void refuse(const char* what);

  // How many forks lie between the first process and this one: getpid() without the system call.
  static inline std::atomic<std::uint32_t> forks{0};
  std::uint32_t made_at_;
};

}  // namespace ringfeed::detail
