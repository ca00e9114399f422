#pragma once

#include <sys/eventfd.h>

#include <cerrno>

#include "descriptor.hpp"
#include "fail.hpp"

namespace ringfeed::detail {

/// A descriptor that polls as readable from raise() until lower().
class ReadyFlag {
 public:
  ReadyFlag() : event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!event_) fail_system(errno, "make a descriptor to poll");
  }

  int fileno() const noexcept { return event_.get(); }
  void raise() const noexcept { eventfd_write(event_.get(), 1); }
  void lower() const noexcept {
    eventfd_t raised = 0;
    eventfd_read(event_.get(), &raised);
  }

 private:
  Descriptor event_;
};

}  // namespace ringfeed::detail
