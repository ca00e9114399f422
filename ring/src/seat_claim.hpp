#pragma once

#include <memory>
#include <vector>

#include "address.hpp"

namespace ringfeed::detail {

/// What a newcomer passes over in a lane, as the sender had committed it already.
struct Missed {
  std::uint64_t entries = 0;
  std::uint64_t records = 0;  // With one that had only begun.
};

struct SeatClaim {
  std::shared_ptr<Segment> segment;
  std::shared_ptr<ByteLocks> locks;
  std::uint32_t seat = 0;
  std::vector<Bookmark> inherited{};  // By lane, if it took over or took a seat again.
  std::vector<Missed> missed{};       // By lane, if it took a seat again.
};

/// Takes a spare or vacated seat if `address` has a live receiver. Otherwise takes over from a dead
/// receiver, if asked to; or else creates the channel, in place of any that was left behind.
SeatClaim claim_seat(const Address& address, const Settings& settings);

}  // namespace ringfeed::detail
