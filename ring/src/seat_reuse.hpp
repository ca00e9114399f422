// Taking a broadcast's seat again, after its receiver has closed or died.
//
// No sender is asked, as a sender may be stopped, idle or gone. The newcomer copies the place of a
// *guide*, a receiver that is still there, and so agrees with the guide on epochs, failures and
// turns. It then passes over the records that were committed before it came, but for those of
// a sender that had run ahead into a later epoch than the newcomer's first.
//
//   1. It locks the seat. The last receiver's lock went only when that receiver held no block.
//   2. It zeroes the seat's cursors. A sender that sees such a cursor overwrites nothing more.
//   3. It flags the seat as attending, and fences. Segment::cursors() has the other fence. So a
//      sender either sees the seat, or has seen no cursor and no head beyond those read next.
//   4. It copies the guide's cursors, reads each lane's head, and clears the seat's bit in every
//      block.
//
// So a block may lack the seat's bit, as it may if its sender was in the middle of a commit. The
// cursor protects that block until the newcomer borrows it, and the newcomer sets the bit then.
//
// A newcomer that is killed at any step is a dead receiver like any other.
#pragma once

#include <optional>

#include "deadline.hpp"
#include "seat_claim.hpp"

namespace ringfeed::detail {

/// Nothing if another party is in the way for now, or if the last of the other receivers has gone.
std::optional<SeatClaim> retake_seat(std::shared_ptr<Segment> segment, std::uint32_t seat,
                                     const Settings& settings, Deadline& deadline);

}  // namespace ringfeed::detail
