#pragma once

#include <optional>

#include <ringfeed/ring.hpp>

#include "lane_rules.hpp"

namespace ringfeed::detail {

/// What a receiver asks for: the ring's options, and some for the layer above.
struct Settings {
  ring::Options options;
  bool ordered = false;
  std::uint64_t max_dataset = 0;
  /// Unless `none`, it keeps bookmarks. With `expected`, it takes over from a receiver that died.
  Succession succession = Succession::none;
  /// Refuses a seat in a named channel of another user's, as it will run what senders send.
  bool must_own = false;
  /// Whether its markers end epochs, which a newcomer then misses no part of after its first.
  bool counts_epochs = false;
  Pattern pattern = Pattern::channel;
  /// For a queue or a stream: the ring that it wants, a power of two.
  std::size_t ring_bytes = 0;
};

/// `free_space` is that of the directory, for a named channel. Throws on options out of range.
Geometry plan_geometry(const Settings& settings, std::optional<std::size_t> free_space);

Preamble preamble_of(const Geometry& geometry);

/// Whether a preamble of this layout version is one that plan_geometry() could have led to.
bool is_sound(const Preamble& preamble);

}  // namespace ringfeed::detail
