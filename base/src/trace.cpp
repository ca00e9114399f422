#include "trace.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace ringfeed::detail::trace {

const bool enabled = std::getenv("RINGFEED_TRACE") != nullptr;

void record(const char* name, Nanoseconds start) noexcept {
  static const int file =
      open(std::getenv("RINGFEED_TRACE"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  const auto microseconds = [](Nanoseconds time) {
    return static_cast<double>(time.count()) / 1e3;
  };
  dprintf(file,
          "%s{\"name\":\"%s\",\"ph\":\"X\",\"pid\":%d,\"tid\":%d,\"ts\":%.3f,\"dur\":%.3f},\n",
          lseek(file, 0, SEEK_END) == 0 ? "[" : "", name, getpid(), gettid(), microseconds(start),
          microseconds(now() - start));
}

}  // namespace ringfeed::detail::trace
