#include "seat_claim.hpp"

#include <unistd.h>

#include <thread>

#include "deadline.hpp"
#include "fail.hpp"

namespace ringfeed::detail {
namespace {

bool try_take(Segment& segment, Presence& presence, std::uint32_t seat) {
  const auto bit = static_cast<std::uint16_t>(1U << seat);
  const auto is_taken = [&] { return (segment.header().flags().taken & bit) != 0; };
  if (is_taken() || !presence.try_hold(held_seat_byte(seat))) return false;
  // Another receiver may have come and gone in between.
  if (is_taken() || !presence.try_hold(open_seat_byte(seat))) {
    presence.release(held_seat_byte(seat));
    return false;
  }
  segment.header().raise({.taken = bit, .closed = 0, .dead = 0, .stopped = 0});
  return true;
}

SeatClaim join(std::shared_ptr<Segment> segment) {
  auto presence = std::make_shared<Presence>(segment->file());
  for (std::uint32_t seat = 0; seat < segment->geometry().seats; ++seat) {
    if (try_take(*segment, *presence, seat)) return {std::move(segment), std::move(presence), seat};
  }
  fail(Errc::seat_taken,
       "every seat of {} is taken, the first by process {}; close that receiver or choose another "
       "name",
       segment->label(), segment->header().seats[0].party.pid.load(std::memory_order_relaxed));
}

}  // namespace

SeatClaim claim_seat(const Address& address, const Settings& settings) {
  using namespace std::chrono_literals;
  // Each turn is lost only to another receiver that is replacing the name at this very moment.
  for (Deadline deadline(5s); deadline.remaining(now()) > 0s;) {
    if (Descriptor file =
            address.is_name() || address.is_handle() ? address.find() : Descriptor()) {
      Presence visitor(file);
      if (visitor.held_by_another(0, max_seats) || !has_segment_magic(file)) {
        return join(address.open(std::move(file)));
      }
      if (address.is_name()) address.remove(file, visitor);
    }
    if (address.is_handle()) {
      fail(Errc::receiver_gone, "the receivers of {} are gone; create a new one", address.label());
    }

    SeatClaim claim;
    claim.segment = address.create(settings, [&](Segment& segment) {
      claim.presence = std::make_shared<Presence>(segment.file());
      try_take(segment, *claim.presence, claim.seat);
      segment.header().seats[0].party.pid.store(static_cast<std::uint64_t>(getpid()),
                                                std::memory_order_relaxed);
    });
    if (claim.segment) return claim;
    std::this_thread::sleep_for(1ms);
  }
  fail(Errc::seat_taken, "a process has stalled while removing {}; resume or end it",
       address.label());
}

}  // namespace ringfeed::detail
