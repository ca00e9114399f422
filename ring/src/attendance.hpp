#pragma once

#include "address.hpp"

namespace ringfeed::detail {

/// A sender's presence in a channel. However it ends, the last to leave removes the name.
class Attendance {
 public:
  Attendance(const Address& address, const Segment& segment)
      : address_(address), segment_(segment), presence_(segment.file()) {}
  Attendance(const Attendance&) = delete;
  Attendance& operator=(const Attendance&) = delete;
  ~Attendance() { leave(); }

  Presence& presence() { return presence_; }

  void leave() noexcept {
    if (std::exchange(left_, true) || origin_.inherited()) return;
    presence_.release(0, party_bytes);
    address_.leave(segment_, presence_);
  }

 private:
  Origin origin_;
  const Address& address_;
  const Segment& segment_;
  Presence presence_;
  bool left_ = false;
};

}  // namespace ringfeed::detail
