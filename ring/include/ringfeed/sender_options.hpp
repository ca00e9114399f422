#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include <ringfeed/timeout.hpp>

namespace ringfeed {

struct SenderOptions {
  /// The lane to take. Unset: a free one, preferring those that the current epoch still awaits.
  std::optional<std::uint32_t> lane{};
  /// How long to wait for the channel to be created.
  Timeout timeout = std::chrono::seconds(30);
};

}  // namespace ringfeed
