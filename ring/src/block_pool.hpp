#pragma once

#include <memory>
#include <span>
#include <vector>

#include "audience.hpp"
#include "segment.hpp"

namespace ringfeed::detail {

/// Whether a block slot describes a block inside its lane's range.
bool is_valid_block(const Geometry& geometry, std::size_t size, std::uint32_t cell);

/// The sender's side of a lane's blocks. Only the holder of the lane's lock may have one.
class BlockPool {
 public:
  /// Inherits the blocks of the lane's earlier senders.
  BlockPool(Segment& segment, const Lane& lane);

  /// Finds a block for each of `refs` by its `bytes`, and sets its `index`; or for none, if they
  /// must wait. The total is within entry_limit(). `paced` keeps just a few entries waiting.
  bool take(std::span<BlockRef> refs, const Audience& audience, bool paced);
  void give_back(std::span<const BlockRef> refs) noexcept;
  /// Call just before committing `entry`.
  void hand_over(std::span<const BlockRef> refs, std::uint64_t entry,
                 std::uint32_t holders) noexcept;

  std::byte* data(std::uint32_t index) const { return blocks_[index].mapping->data(); }

  /// Frees every block that no one holds.
  void trim(const Audience& audience) noexcept;

 private:
  struct Block {
    std::size_t size = 0;
    std::uint32_t cell = 0;
    std::uint64_t entry = 0;
    std::shared_ptr<Mapping> mapping;  // Null until an inherited block is first used.
  };

  /// What reclaim() found that is still out.
  struct Load {
    std::size_t busy_bytes = 0;
    std::size_t waiting_bytes = 0;
    std::size_t waiting_entries = 0;
  };

  std::uint32_t holders_of(std::uint32_t index) const noexcept;
  Load reclaim(const Audience& audience) noexcept;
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
  std::size_t count_ = 0;
  std::size_t total_bytes_ = 0;
  std::size_t peak_bytes_ = 0;  // The most that was in use at once.
};

}  // namespace ringfeed::detail
