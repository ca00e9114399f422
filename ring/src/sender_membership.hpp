#pragma once

#include <optional>

#include "address.hpp"
#include "deadline.hpp"

namespace ringfeed::detail {

/// A sender's membership of a channel. However it ends, the last to leave removes the name, unless
/// a new receiver is expected to come for what is there.
class SenderMembership : boost::noncopyable {
 public:
  SenderMembership(const Address& address, const Segment& segment, Timeout await_restart)
      : address_(address),
        segment_(segment),
        locks_(segment.file()),
        await_restart_(await_restart) {}
  ~SenderMembership() { leave(); }

  ByteLocks& locks() { return locks_; }

  Succession succession() const noexcept {
    return segment_.header().seats[0].succession.load(std::memory_order_relaxed);
  }
  /// Notes whether the seat was found empty, with a successor possible.
  void note_vacancy(bool vacant) {
    if (!vacant) {
      vacancy_.reset();
    } else if (!vacancy_) {
      vacancy_.emplace(await_restart_);
    }
    // Without its name, no successor can find the segment.
    gave_up_ = vacant && (vacancy_->remaining(now()).count() <= 0 || !segment_.has_name());
  }
  bool gave_up() const noexcept { return gave_up_; }

  void leave() noexcept {
    if (std::exchange(left_, true) || origin_.inherited()) return;
    locks_.release(0, party_bytes);
    const Succession needed =
        await_restart_ == no_wait ? Succession::expected : Succession::possible;
    if (gave_up_ || succession() < needed) address_.leave(segment_, locks_);
  }

 private:
  Origin origin_;
  const Address& address_;
  const Segment& segment_;
  ByteLocks locks_;
  Timeout await_restart_;
  std::optional<Deadline> vacancy_;
  bool gave_up_ = false;
  bool left_ = false;
};

}  // namespace ringfeed::detail
