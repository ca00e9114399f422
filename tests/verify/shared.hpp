// What the programs in this folder have in common.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <filesystem>
#include <new>

#include "address.hpp"
#include "channel/channels.hpp"

namespace test {

using Clock = std::chrono::steady_clock;

/// A T that this process shares with the children that it goes on to fork. It is never freed.
template <class T>
T& make_shared_with_children() {
  void* const memory =
      mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  expect(memory != MAP_FAILED, "memory can be shared");
  return *new (memory) T;
}

/// Keeps named channels in a directory of their own, for as long as it lasts.
class PrivateDirectory {
 public:
  PrivateDirectory() {
    expect(mkdtemp(path_.data()) != nullptr, "a directory can be made in /dev/shm");
    setenv("RINGFEED_DIR", path_.c_str(), 1);
  }
  PrivateDirectory(const PrivateDirectory&) = delete;
  PrivateDirectory& operator=(const PrivateDirectory&) = delete;
  ~PrivateDirectory() { std::filesystem::remove_all(path_); }

  bool empty() const { return std::filesystem::is_empty(path_); }

 private:
  std::string path_ = "/dev/shm/ringfeed-verify-XXXXXX";
};

inline std::shared_ptr<detail::Segment> segment_named(
    const std::string& name, detail::Pattern pattern = detail::Pattern::channel) {
  const detail::Address address(name, pattern);
  return address.open(address.find());
}

}  // namespace test
