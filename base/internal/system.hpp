// What the system and the environment allow.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <cstddef>
#include <string>

namespace ringfeed::detail {

std::size_t page_size();
/// Growing a file past this raises SIGXFSZ.
std::size_t file_size_limit();
/// Where named channels are: RINGFEED_DIR, or /dev/shm.
std::string channel_directory();

/// glibc has gettid() only from 2.30.
inline pid_t thread_id() { return static_cast<pid_t>(syscall(SYS_gettid)); }
/// For our own threads: names this one, and leaves signals to the application's.
void enter_own_thread(const char* name) noexcept;

}  // namespace ringfeed::detail
