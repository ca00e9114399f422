#include "byte_locks.hpp"

#include <fcntl.h>

#include <cerrno>
#include <thread>

#include "emulated_locks.hpp"
#include "fail.hpp"
#include "fork.hpp"

namespace ringfeed::detail {
namespace {

ByteLocks* first_locks = nullptr;

bool lacks_description_locks(const Descriptor& file) {
  struct flock range = byte_range(F_WRLCK, 0, 1);
  return fcntl(file.get(), F_OFD_GETLK, &range) != 0 && errno != EBADF;
}

}  // namespace

ByteLocks::ByteLocks(const Descriptor& file) : is_emulated_(lacks_description_locks(file)) {
  at_fork<nullptr, nullptr, close_all_in_child>();

  // Opened under the lock, so that no fork comes between the opening and the listing.
  const auto lock = lock_process_tables();
  file_ = is_emulated_ ? emulated_locks::enter(file)
                       : open(file.self_path().c_str(), O_RDWR | O_CLOEXEC);
  if (file_ < 0) fail_system(errno, "reopen the channel through /proc");
  next_ = std::exchange(first_locks, this);
}

ByteLocks::~ByteLocks() {
  // Closing would not do: a child that was forked a moment ago may not have closed its copy yet.
  release(0, 0);
  const auto lock = lock_process_tables();
  if (file_ >= 0) is_emulated_ ? emulated_locks::leave(file_) : static_cast<void>(close(file_));
  ByteLocks** link = &first_locks;
  while (*link != this) link = &(*link)->next_;
  *link = next_;
}

void ByteLocks::close_all_in_child() noexcept {
  for (ByteLocks* each = first_locks; each != nullptr; each = each->next_) {
    if (each->file_ >= 0 && !each->is_emulated_) close(each->file_);
    each->file_ = -1;
  }
  emulated_locks::forget_all();
}

bool ByteLocks::try_hold(std::size_t byte) {
  struct flock range = byte_range(F_WRLCK, byte, 1);
  if (is_emulated_ ? emulated_locks::try_hold(file_, this, byte)
                   : fcntl(file_, F_OFD_SETLK, &range) == 0) {
    return true;
  }
  if (errno != EAGAIN && errno != EACCES) {
    fail_system(errno, "lock a byte of the channel, as is needed to notice a process's death");
  }
  return false;
}

bool ByteLocks::hold_within(std::size_t byte, Timeout timeout) {
  using namespace std::chrono_literals;
  for (Deadline deadline(timeout); !try_hold(byte); std::this_thread::sleep_for(1ms)) {
    if (deadline.remaining(now()) <= 0s) return false;
  }
  return true;
}

void ByteLocks::release(std::size_t first_byte, std::size_t bytes) noexcept {
  if (file_ < 0) return;
  if (is_emulated_) return emulated_locks::release(file_, this, first_byte, bytes);
  struct flock range = byte_range(F_UNLCK, first_byte, bytes);
  fcntl(file_, F_OFD_SETLK, &range);
}

bool ByteLocks::held_by_another(std::size_t first_byte, std::size_t bytes) const noexcept {
  if (is_emulated_ && emulated_locks::held_in_this_process(file_, this, first_byte, bytes)) {
    return true;
  }
  struct flock range = byte_range(F_WRLCK, first_byte, bytes);
  return fcntl(file_, is_emulated_ ? F_GETLK : F_OFD_GETLK, &range) != 0 || range.l_type != F_UNLCK;
}

bool is_locked(const Descriptor& file, std::size_t first_byte, std::size_t bytes) {
  struct flock range = byte_range(F_WRLCK, first_byte, bytes);
  if (fcntl(file.get(), F_GETLK, &range) != 0) fail_system(errno, "test the locks of a channel");
  return range.l_type != F_UNLCK;
}

bool share_with_descendants(int file, std::size_t byte) {
  struct flock range = byte_range(F_RDLCK, byte, 1);
  return fcntl(file, F_OFD_SETLK, &range) == 0;
}

}  // namespace ringfeed::detail
