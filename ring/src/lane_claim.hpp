#pragma once

#include <memory>
#include <optional>

#include "address.hpp"
#include "deadline.hpp"

namespace ringfeed::detail {

/// Waits until `address` leads to a segment that has a live receiver.
std::shared_ptr<Segment> await_channel(const Address& address, Deadline& deadline);

/// Locks the lane `wanted`, or else the most fitting free one, and makes sure that it has pages.
Lane claim_lane(Segment& segment, ByteLocks& locks, std::optional<std::uint32_t> wanted);

/// For one that has just taken the lane's lock, and has seen that no one is trimming it.
Lane open_lane(Segment& segment, std::uint32_t index);

}  // namespace ringfeed::detail
