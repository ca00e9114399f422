// What a lane's numbers mean. Senders, receivers and inspect-ring all go by these.
#pragma once

#include "layout.hpp"
#include "system.hpp"

namespace ringfeed::detail {

/// The number of entries committed, given LaneControl::head and the slot that it points at.
inline std::uint64_t true_head(std::uint64_t trailing_head, const Slot& slot) {
  return trailing_head + (slot.commits(trailing_head) ? 1 : 0);
}

/// What is wrong with a committed entry, whatever came before it; or null.
inline const char* entry_fault(const SlotBody& body, std::size_t ring_bytes) {
  using Kind = ring::Entry::Kind;
  if (body.kind > Kind::left || body.part > only_part ||
      (body.kind != Kind::record && body.blocks != 0)) {
    return "its kind is unknown or out of place";
  }
  const std::size_t offset = body.position & (ring_bytes - 1);
  const bool is_inside = offset % record_alignment == 0 && body.blocks <= max_entry_blocks &&
                         offset + footprint(body.record_bytes, body.blocks) <= ring_bytes;
  return is_inside ? nullptr : "it lies outside the ring";
}

/// The largest record that goes in the ring.
inline std::size_t inline_limit(const Geometry& geometry) {
  return std::min<std::size_t>(geometry.ring_bytes / 4, 32 * kib);
}

/// The most that the blocks of one entry, or of all that wait, may come to.
inline std::size_t entry_limit(const Geometry& geometry) { return geometry.capacity / 2; }

/// Whether a block slot describes a block inside its lane's range.
inline bool is_valid_block(const Geometry& geometry, std::size_t size, std::size_t place) {
  return size != 0 && size <= entry_limit(geometry) && (size | place) % page_size() == 0 &&
         place <= geometry.block_range - size;
}

/// Whether one seat could keep so much for ever, and the sender still go on. The seats share half
/// of the lane, as each may keep different blocks.
inline bool may_keep(const Geometry& geometry, std::size_t bytes, std::size_t blocks) {
  return bytes * geometry.seats <= geometry.capacity / 2 &&
         blocks * geometry.seats <= blocks_per_lane / 2;
}

/// How near a lane with no depth is to making its sender wait, which it does from 1 up. `entries`
/// with blocks are waiting, and those and the next come to `bytes`.
///
/// Few blocks in turn stay in the cache, and more would only wait. A huge one also stalls the
/// sender while it is allocated.
inline double paced_fill(const Geometry& geometry, std::size_t entries, std::size_t bytes) {
  const auto fill = [&](double most_entries, std::size_t most_bytes) {
    return std::min(static_cast<double>(entries) / most_entries,
                    static_cast<double>(bytes) / static_cast<double>(most_bytes + 1));
  };
  return std::max(fill(4, std::max<std::size_t>(geometry.ring_bytes, 1 * mib)), fill(2, 256 * mib));
}

}  // namespace ringfeed::detail
