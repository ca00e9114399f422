#include "presence.hpp"

#include <fcntl.h>
#include <pthread.h>

#include <cerrno>

#include "fail.hpp"
#include "process_lock.hpp"

namespace ringfeed::detail {
namespace {

Presence* first_presence = nullptr;

// Zero bytes means all that follow.
struct flock byte_range(short type, std::size_t first_byte, std::size_t bytes) {
  struct flock range {};
  range.l_type = type;
  range.l_whence = SEEK_SET;
  range.l_start = static_cast<off_t>(first_byte);
  range.l_len = static_cast<off_t>(bytes);
  return range;
}

bool set_lock(const Descriptor& file, short type, std::size_t first_byte, std::size_t bytes) {
  struct flock range = byte_range(type, first_byte, bytes);
  return fcntl(file.get(), F_OFD_SETLK, &range) == 0;
}

}  // namespace

Presence::Presence(const Descriptor& segment) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] { pthread_atfork(nullptr, nullptr, close_all_in_child); });

  // Opened under the lock, so that no fork comes between the opening and the listing.
  const auto lock = lock_process_tables();
  const std::string path = segment.self_path();
  file_ = Descriptor(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file_) fail_system(errno, "reopen the channel through /proc");
  next_ = std::exchange(first_presence, this);
}

Presence::~Presence() {
  const auto lock = lock_process_tables();
  // Closing would not do: a child that was forked a moment ago may not have closed its copy yet.
  if (file_) set_lock(file_, F_UNLCK, 0, 0);
  file_ = {};
  Presence** link = &first_presence;
  while (*link != this) link = &(*link)->next_;
  *link = next_;
}

void Presence::close_all_in_child() noexcept {
  for (Presence* each = first_presence; each != nullptr; each = each->next_) each->file_ = {};
}

bool Presence::try_hold(std::size_t byte) {
  if (set_lock(file_, F_WRLCK, byte, 1)) return true;
  if (errno != EAGAIN && errno != EACCES) fail_system(errno, "lock a byte of the channel");
  return false;
}

void Presence::release(std::size_t first_byte, std::size_t bytes) noexcept {
  set_lock(file_, F_UNLCK, first_byte, bytes);
}

bool Presence::held_by_another(std::size_t first_byte, std::size_t bytes) const noexcept {
  struct flock range = byte_range(F_WRLCK, first_byte, bytes);
  return fcntl(file_.get(), F_OFD_GETLK, &range) != 0 || range.l_type != F_UNLCK;
}

}  // namespace ringfeed::detail
