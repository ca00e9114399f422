#pragma once

#include <memory>
#include <vector>

#include "address.hpp"

namespace ringfeed::detail {

struct SeatClaim {
  std::shared_ptr<Segment> segment;
  std::shared_ptr<ByteLocks> locks;
  std::uint32_t seat = 0;
  std::vector<Bookmark> inherited{};  // By lane, if it took over.
};

/// Takes a spare seat if `address` has a live receiver. Otherwise takes over from a dead one, if
/// asked to; or else creates the channel, in place of any that was left behind.
SeatClaim claim_seat(const Address& address, const Settings& settings);

}  // namespace ringfeed::detail
