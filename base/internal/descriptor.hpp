#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <string>
#include <utility>

#include <boost/core/noncopyable.hpp>

namespace ringfeed::detail {

using FileIdentity = std::pair<dev_t, ino_t>;
inline FileIdentity identity_of(const struct stat& file) { return {file.st_dev, file.st_ino}; }

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) noexcept : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    Descriptor old(std::move(other));
    std::swap(fd_, old.fd_);
    return *this;
  }
  ~Descriptor() {
    if (fd_ >= 0) dispose(fd_);
  }

  /// Opens, for reading and writing, a file that this process may hold ByteLocks on.
  static Descriptor open_shared(const std::string& path, int flags);

  int get() const noexcept { return fd_; }
  explicit operator bool() const noexcept { return fd_ >= 0; }

  struct stat status() const;
  /// Whether `path` names this very file, and not by a symbolic link.
  bool is_at(const std::string& path) const;

  /// Opening this gives a new open file description of the same file, named or not.
  std::string self_path() const { return "/proc/self/fd/" + std::to_string(fd_); }

 private:
  /// Closes it, unless that would drop locks: see emulated_locks.hpp.
  static void dispose(int fd) noexcept;

  int fd_ = -1;
};

}  // namespace ringfeed::detail
