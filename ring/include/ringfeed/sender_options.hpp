// How a Sender or a ring::Writer joins its channel.
//
//     Sender third("train", {.lane = 2, .timeout = std::chrono::seconds(5)});
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include <ringfeed/timeout.hpp>

namespace ringfeed {

/// Which lane a sender takes, and how long it waits for a receiver.
struct SenderOptions {
  /// The lane to take. Unset: a free one, preferring those that the current epoch still awaits.
  std::optional<std::uint32_t> lane{};
  /// How long to wait for the channel to be created.
  Timeout timeout = std::chrono::seconds(30);
  /// If the receiver of a named channel dies, how long to wait for another to take over before
  /// throwing ReceiverGone. Meanwhile, sending goes on until the lane is full.
  Timeout await_restart = no_wait;
};

}  // namespace ringfeed
