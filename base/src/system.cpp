#include "system.hpp"

#include <sys/resource.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>

#include "descriptor.hpp"
#include "fail.hpp"

namespace ringfeed::detail {

std::size_t page_size() { return static_cast<std::size_t>(getpagesize()); }

std::size_t file_size_limit() {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_FSIZE, &limit);
  return limit.rlim_cur;
}

std::string channel_directory() {
  const char* const chosen = std::getenv("RINGFEED_DIR");
  // Absolute, as the process may change its directory before it removes the name.
  return chosen != nullptr && *chosen != '\0' ? std::filesystem::absolute(chosen).string()
                                              : "/dev/shm";
}

void enter_own_thread(const char* name) noexcept {
  sigset_t signals;
  sigfillset(&signals);
  // Faults are raised whatever the mask.
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGSYS}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  pthread_setname_np(pthread_self(), name);
}

struct stat Descriptor::status() const {
  struct stat status {};
  if (fstat(fd_, &status) != 0) fail_system(errno, "examine an open file");
  return status;
}

bool Descriptor::is_at(const std::string& path) const {
  struct stat named {};
  return lstat(path.c_str(), &named) == 0 && identity_of(named) == identity_of(status());
}

}  // namespace ringfeed::detail
