#include "crowd_bell.hpp"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace ringfeed::detail {

// A queue often has more parties than there are CPUs, and the one awaited may need this one.
void CrowdBell::give_way() noexcept { sched_yield(); }

void CrowdBell::wake_one() const noexcept {
  // One that has looked, and is about to sleep, then does not.
  state_.fetch_add(2, std::memory_order_relaxed);
  if (syscall(SYS_futex, &state_, FUTEX_WAKE, 1, nullptr, nullptr, 0) == 0) wake_all();
}

void CrowdBell::wake_all() const noexcept {
  state_.fetch_add(2, std::memory_order_relaxed);
  // The kernel clears the bit and wakes in one step, so no one sleeps on at a clear bell.
  syscall(SYS_futex, &state_, FUTEX_WAKE_OP, INT_MAX, nullptr, &state_,
          FUTEX_OP(FUTEX_OP_ANDN, asleep, FUTEX_OP_CMP_EQ, 0));
}

void CrowdBell::sleep(std::uint32_t state, Nanoseconds duration) const noexcept {
  const timespec timeout{.tv_sec = 0, .tv_nsec = duration.count()};
  // However this returns, the caller looks again.
  syscall(SYS_futex, &state_, FUTEX_WAIT, state, &timeout, nullptr, 0);
}

}  // namespace ringfeed::detail
