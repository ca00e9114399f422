#include "emulated_locks.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <list>
#include <map>
#include <vector>

#include "fork.hpp"

namespace ringfeed::detail {
namespace {

struct LockedFile {
  dev_t device;
  ino_t inode;
  int descriptor;
  std::size_t parties = 0;
  std::map<std::size_t, const void*> holders{};  // By byte.
  std::vector<int> parked{};

  void close_all() const noexcept {
    close(descriptor);
    for (const int each : parked) close(each);
  }
};

// Made at the first need and never destroyed, as threads may run while the process exits.
std::atomic<std::list<LockedFile>*> locked_files{nullptr};

template <class Matches>
LockedFile* find_locked(Matches matches) {
  if (locked_files == nullptr) return nullptr;
  const auto found = std::ranges::find_if(*locked_files, matches);
  return found != locked_files.load()->end() ? &*found : nullptr;
}

LockedFile* locked_by(int descriptor) {
  return find_locked([&](const LockedFile& each) { return each.descriptor == descriptor; });
}

LockedFile* locked_at(const struct stat& status) {
  return find_locked([&](const LockedFile& each) {
    return each.device == status.st_dev && each.inode == status.st_ino;
  });
}

bool is_within(std::size_t byte, std::size_t first_byte, std::size_t bytes) {
  return byte >= first_byte && (bytes == 0 || byte - first_byte < bytes);
}

}  // namespace

void Descriptor::dispose(int fd) noexcept {
  const int error = errno;
  const auto lock =
      locked_files != nullptr ? lock_process_tables() : std::unique_lock<std::mutex>();
  struct stat status {};
  if (LockedFile* const file = lock && fstat(fd, &status) == 0 ? locked_at(status) : nullptr) {
    file->parked.push_back(fd);
  } else {
    close(fd);
  }
  errno = error;
}

Descriptor Descriptor::open_shared(const std::string& path, int flags) {
  if (struct stat status{}; locked_files != nullptr && stat(path.c_str(), &status) == 0) {
    const auto lock = lock_process_tables();
    if (LockedFile* const file = locked_at(status); file != nullptr && !file->parked.empty()) {
      const int parked = file->parked.back();
      file->parked.pop_back();
      return Descriptor(parked);
    }
  }
  return Descriptor(open(path.c_str(), O_RDWR | O_CLOEXEC | flags, 0600));
}

namespace emulated_locks {

int enter(const Descriptor& file) {
  struct stat status {};
  if (fstat(file.get(), &status) != 0) return -1;
  if (locked_files == nullptr) locked_files = new std::list<LockedFile>;
  LockedFile* locked = locked_at(status);
  if (locked == nullptr) {
    const int copy = fcntl(file.get(), F_DUPFD_CLOEXEC, 0);
    if (copy < 0) return -1;
    locked = &locked_files.load()->emplace_back(LockedFile{status.st_dev, status.st_ino, copy});
  }
  ++locked->parties;
  return locked->descriptor;
}

void leave(int file) noexcept {
  LockedFile* const locked = locked_by(file);
  if (--locked->parties != 0) return;
  locked->close_all();
  locked_files.load()->remove_if([](const LockedFile& each) { return each.parties == 0; });
}

void forget_all() noexcept {
  if (locked_files == nullptr) return;
  for (const LockedFile& each : *locked_files) each.close_all();
  locked_files.load()->clear();
}

bool try_hold(int file, const void* party, std::size_t byte) {
  const auto lock = lock_process_tables();
  LockedFile* const locked = locked_by(file);
  errno = locked == nullptr ? EBADF : EAGAIN;
  if (locked == nullptr) return false;
  const auto [holder, is_free] = locked->holders.try_emplace(byte, party);
  struct flock range = byte_range(F_WRLCK, byte, 1);
  if (!is_free || fcntl(file, F_SETLK, &range) == 0) return holder->second == party;
  locked->holders.erase(holder);
  return false;
}

void release(int file, const void* party, std::size_t first_byte, std::size_t bytes) noexcept {
  const auto lock = lock_process_tables();
  std::erase_if(locked_by(file)->holders, [&](const auto& held) {
    if (held.second != party || !is_within(held.first, first_byte, bytes)) return false;
    struct flock range = byte_range(F_UNLCK, held.first, 1);
    fcntl(file, F_SETLK, &range);
    return true;
  });
}

bool held_in_this_process(int file, const void* party, std::size_t first_byte,
                          std::size_t bytes) noexcept {
  const auto lock = lock_process_tables();
  const LockedFile* const locked = locked_by(file);
  return locked != nullptr && std::ranges::any_of(locked->holders, [&](const auto& held) {
           return held.second != party && is_within(held.first, first_byte, bytes);
         });
}

}  // namespace emulated_locks
}  // namespace ringfeed::detail
