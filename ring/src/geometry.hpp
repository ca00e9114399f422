#pragma once

#include <optional>

#include <ringfeed/ring.hpp>

#include "layout.hpp"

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
};

/// `free_space` is that of the directory, for a named channel. Throws on options out of range.
Geometry plan_geometry(const Settings& settings, std::optional<std::size_t> free_space);

Preamble preamble_of(const Geometry& geometry);

/// Whether a preamble of this layout version is one that plan_geometry() could have led to.
bool is_sound(const Preamble& preamble);

std::size_t page_size();
/// Growing a file past this raises SIGXFSZ.
std::size_t file_size_limit();

/// The most that the blocks of one entry may come to.
inline std::size_t entry_limit(const Geometry& geometry) { return geometry.capacity / 2; }

/// The largest record that goes in the ring.
inline std::size_t inline_limit(const Geometry& geometry) {
  return std::min<std::size_t>(geometry.ring_bytes / 4, 32 * kib);
}

}  // namespace ringfeed::detail
