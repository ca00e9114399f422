#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include <ringfeed/detail/storage.hpp>

#include "byte_locks.hpp"
#include "chore.hpp"
#include "segment.hpp"

namespace ringfeed::detail {

/// The `index` of a BlockRef that has yet to get its block.
inline constexpr std::uint32_t no_block = blocks_per_lane;

/// For a receiver: frees the blocks that no one holds, unless the lane has a sender.
void trim_if_vacant(Segment& segment, const Lane& lane) noexcept;

/// The sender's side of a lane's blocks. Only the holder of the lane's lock may have one.
class BlockPool {
 public:
  /// Inherits the blocks of the lane's earlier senders.
  BlockPool(Segment& segment, const Lane& lane);

  /// Finds a block for each of `refs` that names no draft, and sets its `index`; or for none, if
  /// they must wait. Their total is within entry_room(). `paced` keeps just a few entries waiting.
  bool take(std::span<BlockRef> refs, const CursorSnapshot& cursors, bool paced);
  void give_back(std::span<const BlockRef> refs) noexcept;
  /// Call just before committing `entry`.
  void hand_over(std::span<const BlockRef> refs, std::uint64_t entry,
                 std::uint32_t holders) noexcept;

  /// Of a block that has been taken.
  const std::shared_ptr<Mapping>& mapping(std::uint32_t index) const {
    return blocks_[index].mapping;
  }

  /// A Window on a block that an entry may name later. Empty if it would have to wait, or if too
  /// much is drafted.
  StorageRef draft(std::size_t bytes, const CursorSnapshot& cursors);
  /// Nothing unless committing that block would send what `window` shows.
  std::optional<std::uint32_t> block_of_draft(const StorageRef& window) noexcept;
  /// Ends the draft, if it has not been committed.
  void forfeit(const StorageRef& window) noexcept;
  /// What an entry's blocks may come to, besides drafts. It is over half of entry_limit().
  std::size_t entry_room() noexcept;

  /// Whether an entry of `bytes` would need new blocks, though some are lent and may come back, and
  /// `entries` wait that the receiver can go on with.
  bool would_grow_early(std::size_t bytes, std::size_t entries,
                        const CursorSnapshot& cursors) noexcept;

  /// Frees every block that no one holds.
  void trim() noexcept;
  /// Has idle blocks freed once they have not been needed for a while.
  void watch() noexcept;
  /// Call before the lane's lock goes.
  void leave() noexcept;

 private:
  struct Block {
    std::size_t size = 0;
    std::size_t place = 0;
    std::uint64_t entry = 0;
    std::shared_ptr<Mapping> mapping{};  // Null until an inherited block is first used.
    StorageRef window{};                 // Shared with a draft, which may outlast the commit.
    bool is_draft = false;
  };

  /// What reclaim() found that is still out.
  struct Load {
    std::size_t busy_bytes = 0;
    std::size_t waiting_bytes = 0;
    std::size_t waiting_entries = 0;
  };

  std::uint32_t holders_of(std::uint32_t index) const noexcept;
  static bool is_seen(Block& block) noexcept;
  Load reclaim(const CursorSnapshot& cursors) noexcept;
  void reclaim_drafts() noexcept;
  std::optional<std::uint32_t> find_draft(const StorageRef& window) const noexcept;
  void end_draft(std::uint32_t index) noexcept;
  bool find_blocks(std::span<BlockRef> refs, const CursorSnapshot& cursors, bool paced);
  bool reuse(BlockRef& ref, std::size_t& slack);
  void grow(BlockRef& ref, std::size_t size);
  std::size_t lowest_gap(std::size_t size) const;
  void map(std::uint32_t index);
  void make_idle(std::span<const BlockRef> refs) noexcept;
  bool free_surplus() noexcept;
  void free_idle_over(std::size_t total_bytes) noexcept;
  void free(std::uint32_t index) noexcept;

  Segment& segment_;
  const Lane& lane_;
  std::size_t page_;
  std::mutex mutex_;  // Keeps the chore out.
  std::vector<Block> blocks_;
  std::vector<std::uint32_t> busy_;  // In the order of their entries.
  std::vector<std::uint32_t> idle_;  // The most recently used last.
  std::vector<std::uint32_t> drafts_;
  std::size_t drafted_bytes_ = 0;
  std::size_t count_ = 0;
  std::size_t total_bytes_ = 0;
  std::size_t peak_bytes_ = 0;  // The most that was in use at once.
  // What was needed since the chore last ran, and in the second before that.
  std::array<std::size_t, 2> recent_bytes_{};
  Chore chore_{[this] { return free_surplus(); }};
};

}  // namespace ringfeed::detail
