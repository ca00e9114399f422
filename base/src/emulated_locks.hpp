// Locks for each party, made of the classic kind that belongs to a whole process.
//
// Those have two flaws. Parties in one process do not see each other's, so a table here says who
// holds what. And closing any descriptor of the file drops them all, so while a file is in the
// table its descriptors are parked, to be used again or closed with the last party.
#pragma once

#include <fcntl.h>

#include <cstddef>

#include "descriptor.hpp"

namespace ringfeed::detail {

inline struct flock byte_range(short type, std::size_t first_byte, std::size_t bytes) {
  struct flock range {};
  range.l_type = type;
  range.l_whence = SEEK_SET;
  range.l_start = static_cast<off_t>(first_byte);
  range.l_len = static_cast<off_t>(bytes);
  return range;
}

namespace emulated_locks {

// The caller of these three has lock_process_tables(), or is a child that was just forked.

/// The descriptor that this process locks `file` by, or -1 with errno set.
int enter(const Descriptor& file);
void leave(int file) noexcept;
void forget_all() noexcept;

/// Sets errno if it returns false.
bool try_hold(int file, const void* party, std::size_t byte);
void release(int file, const void* party, std::size_t first_byte, std::size_t bytes) noexcept;
/// By a party other than this one.
bool held_in_this_process(int file, const void* party, std::size_t first_byte,
                          std::size_t bytes) noexcept;

}  // namespace emulated_locks
}  // namespace ringfeed::detail
