#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "audience.hpp"
#include "draft.hpp"
#include "geometry.hpp"
#include "segment.hpp"

namespace ringfeed::detail {

/// The `index` of a BlockRef that has yet to get its block.
inline constexpr std::uint32_t no_block = blocks_per_lane;

/// A lane with no depth stops at this many entries, if they and the next exceed this size.
struct Pace {
  std::size_t entries;
  std::size_t bytes;
};

/// Few blocks in turn stay in the cache, and more would only wait. A huge one also stalls the
/// sender while it is allocated.
inline std::array<Pace, 2> paces(const Geometry& geometry) {
  return {Pace{4, std::max<std::size_t>(geometry.ring_bytes, 1 * mib)}, Pace{2, 256 * mib}};
}

/// Whether a block slot describes a block inside its lane's range.
bool is_valid_block(const Geometry& geometry, std::size_t size, std::uint32_t cell);

/// The sender's side of a lane's blocks. Only the holder of the lane's lock may have one.
class BlockPool {
 public:
  /// Inherits the blocks of the lane's earlier senders.
  BlockPool(Segment& segment, const Lane& lane);

  /// Finds a block for each of `refs` that names no draft, and sets its `index`; or for none, if
  /// they must wait. Their total is within entry_room(). `paced` keeps just a few entries waiting.
  bool take(std::span<BlockRef> refs, const Audience& audience, bool paced);
  void give_back(std::span<const BlockRef> refs) noexcept;
  /// Call just before committing `entry`.
  void hand_over(std::span<const BlockRef> refs, std::uint64_t entry,
                 std::uint32_t holders) noexcept;

  const std::shared_ptr<Mapping>& mapping(std::uint32_t index) const {
    return blocks_[index].mapping;
  }

  /// Null if it would have to wait, or if too much is drafted.
  std::unique_ptr<Draft> draft(std::size_t bytes, const Audience& audience);
  /// What an entry's blocks may come to, besides drafts. It is over half of entry_limit().
  std::size_t entry_room() noexcept {
    if (!drafts_.empty()) reclaim_drafts();
    return entry_limit(segment_.geometry()) - drafted_bytes_;
  }

  /// Whether an entry of `bytes` would need new blocks, though some are lent and may come back, and
  /// `entries` wait that the receiver can go on with.
  bool would_grow_early(std::size_t bytes, std::size_t entries, const Audience& audience) noexcept;

  /// Frees every block that no one holds.
  void trim(const Audience& audience) noexcept;

 private:
  struct Block {
    std::size_t size = 0;
    std::uint32_t cell = 0;
    std::uint64_t entry = 0;
    std::shared_ptr<Mapping> mapping;  // Null until an inherited block is first used.
    std::shared_ptr<std::atomic<bool>> draft_dropped{};  // Set while it is a draft.
  };

  /// What reclaim() found that is still out.
  struct Load {
    std::size_t busy_bytes = 0;
    std::size_t waiting_bytes = 0;
    std::size_t waiting_entries = 0;
  };

  std::uint32_t holders_of(std::uint32_t index) const noexcept;
  Load reclaim(const Audience& audience) noexcept;
  void reclaim_drafts() noexcept;
  void end_draft(Block& block) noexcept;
  bool reuse(BlockRef& ref, std::size_t& slack);
  void grow(BlockRef& ref, std::size_t size);
  std::uint32_t free_cell(std::size_t size) const;
  void map(std::uint32_t index);
  void free_oldest_idle() noexcept;
  void free(std::uint32_t index) noexcept;
  std::size_t offset_of(const Block& block) const;

  Segment& segment_;
  const Lane& lane_;
  std::size_t page_;
  std::vector<Block> blocks_;
  std::vector<std::uint32_t> busy_;  // In the order of their entries.
  std::vector<std::uint32_t> idle_;  // The most recently used last.
  std::vector<std::uint32_t> drafts_;
  std::size_t drafted_bytes_ = 0;
  std::size_t count_ = 0;
  std::size_t total_bytes_ = 0;
  std::size_t peak_bytes_ = 0;  // The most that was in use at once.
};

}  // namespace ringfeed::detail
