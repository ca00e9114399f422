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

}  // namespace ringfeed::detail
