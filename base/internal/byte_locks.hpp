#pragma once

#include <cstddef>

#include "deadline.hpp"
#include "descriptor.hpp"

namespace ringfeed::detail {

/// One party's locks on bytes of a file. The kernel drops them when its process dies, and a forked
/// child has no share in them.
///
/// They belong to an open file description of the party's own. That is never mapped, and is closed
/// in a forked child, as either would keep the locks alive after the party's death. Where the
/// kernel has no such locks, as in gVisor, emulated_locks.hpp stands in.
class ByteLocks : boost::noncopyable {
 public:
  explicit ByteLocks(const Descriptor& file);
  ~ByteLocks();

  bool try_hold(std::size_t byte);
  bool hold_within(std::size_t byte, Timeout timeout);
  /// Zero bytes means all that follow, here and below.
  void release(std::size_t first_byte, std::size_t bytes = 1) noexcept;

  /// Whether another party holds any of these bytes. When the kernel cannot say, one does.
  bool held_by_another(std::size_t first_byte, std::size_t bytes = 1) const noexcept;

 private:
  static void close_all_in_child() noexcept;

  int file_ = -1;
  bool is_emulated_;
  ByteLocks* next_ = nullptr;  // In the list of all in this process.
};

/// The same question from a process that holds none, and may have the file open only for reading.
bool is_locked(const Descriptor& file, std::size_t first_byte, std::size_t bytes = 1);

/// Takes a lock that others may take too, and that lasts while any forked copy of `file` is open.
bool share_with_descendants(int file, std::size_t byte);

}  // namespace ringfeed::detail
