#include "block_pool.hpp"

#include <algorithm>
#include <bitset>

#include "fail.hpp"
#include "geometry.hpp"

namespace ringfeed::detail {
namespace {

// What is left when half the blocks are lent, and an entry takes all that it may.
constexpr std::size_t max_drafts = blocks_per_lane / 2 - max_entry_blocks;

// Idle blocks are kept for reuse up to this many times the most ever in use, or this much.
constexpr std::size_t idle_allowance = 3;
constexpr std::size_t always_kept_bytes = 16 * mib;

// Of equal blocks up to this size, the longest idle is reused, as it has left the receiver's own
// cache. Of larger ones the last is, as it has not left the cache that the cores share.
constexpr std::size_t most_rested_bytes = 1 * mib;

}  // namespace

bool is_valid_block(const Geometry& geometry, std::size_t size, std::uint32_t cell) {
  return size != 0 && size <= entry_limit(geometry) && size % page_size() == 0 &&
         cell < cell_count(geometry, cell_bytes(size));
}

BlockPool::BlockPool(Segment& segment, const Lane& lane)
    : segment_(segment), lane_(lane), page_(page_size()), blocks_(blocks_per_lane) {
  busy_.reserve(blocks_per_lane);
  idle_.reserve(blocks_per_lane);
  drafts_.reserve(max_drafts);
  const std::uint64_t head = lane.head();
  for (std::uint32_t index = 0; index < blocks_per_lane; ++index) {
    BlockSlot& slot = lane.blocks[index];
    Block& block = blocks_[index];
    // Pairs with the release in a predecessor's grow().
    block.size = slot.size.load(std::memory_order_acquire);
    if (block.size == 0) continue;
    block.cell = slot.cell.load(std::memory_order_relaxed);
    block.entry = slot.entry.load(std::memory_order_relaxed);
    if (!is_valid_block(segment.geometry(), block.size, block.cell)) {
      fail(Errc::corrupt_segment, "the blocks of lane {} of {} are corrupt; restart its receiver",
           lane.index, segment.label());
    }
    if (block.entry >= head) slot.holders.store(0, std::memory_order_relaxed);
    (holders_of(index) != 0 ? busy_ : idle_).push_back(index);
    total_bytes_ += block.size;
    ++count_;
  }
  std::sort(busy_.begin(), busy_.end(),
            [&](auto left, auto right) { return blocks_[left].entry < blocks_[right].entry; });
}

// The acquire pairs with the release in Loans::give_back().
std::uint32_t BlockPool::holders_of(std::uint32_t index) const noexcept {
  return lane_.blocks[index].holders.load(std::memory_order_acquire);
}

BlockPool::Load BlockPool::reclaim(const Audience& audience) noexcept {
  reclaim_drafts();
  Load load;
  std::uint64_t last_waiting = ~std::uint64_t{0};
  std::erase_if(busy_, [&](std::uint32_t index) {
    const Block& block = blocks_[index];
    if (block.entry >= audience.slowest() && block.entry < audience.head()) {
      load.waiting_bytes += block.size;
      if (std::exchange(last_waiting, block.entry) != block.entry) ++load.waiting_entries;
    } else if (!audience.holds(holders_of(index), block.entry)) {
      idle_.push_back(index);
      return true;
    }
    load.busy_bytes += block.size;
    return false;
  });
  return load;
}

void BlockPool::reclaim_drafts() noexcept {
  std::erase_if(drafts_, [&](std::uint32_t index) {
    // Pairs with the release in ~Draft().
    if (!blocks_[index].draft_dropped->load(std::memory_order_acquire)) return false;
    end_draft(blocks_[index]);
    idle_.push_back(index);
    return true;
  });
}

void BlockPool::end_draft(Block& block) noexcept {
  block.draft_dropped.reset();
  drafted_bytes_ -= block.size;
}

std::unique_ptr<Draft> BlockPool::draft(std::size_t bytes, const Audience& audience) {
  // A draft may be kept for ever, and the rest must do for any slice.
  const std::size_t spare = entry_room() - entry_limit(segment_.geometry()) / 2;
  BlockRef ref{.index = no_block, .label = 0, .bytes = bytes};
  if (bytes == 0 || drafts_.size() == max_drafts || bytes >= spare ||
      !take({&ref, 1}, audience, false)) {
    return nullptr;
  }
  Block& block = blocks_[ref.index];
  idle_.push_back(ref.index);  // Until it is certain to be a draft.
  if (block.size >= spare) return nullptr;
  std::unique_ptr<Draft> draft(new Draft(ref.index, block.mapping));
  idle_.pop_back();
  block.draft_dropped = draft->dropped_;
  drafts_.push_back(ref.index);
  drafted_bytes_ += block.size;
  return draft;
}

bool BlockPool::take(std::span<BlockRef> refs, const Audience& audience, bool paced) {
  const Geometry& geometry = segment_.geometry();
  const Load load = reclaim(audience);
  std::size_t needed = drafted_bytes_;
  std::size_t blocks = busy_.size() + drafts_.size();
  for (const BlockRef& ref : refs) {
    if (ref.index != no_block) continue;
    needed += align_up(ref.bytes, page_);
    ++blocks;
  }

  const std::size_t waiting = load.waiting_bytes + needed;
  const std::size_t busy = load.busy_bytes + needed;
  const auto is_reached = [&](const Pace& pace) {
    return load.waiting_entries >= pace.entries && waiting > pace.bytes;
  };
  if (waiting > entry_limit(geometry) || busy > geometry.capacity || blocks > blocks_per_lane ||
      (paced && std::ranges::any_of(paces(geometry), is_reached))) {
    return false;
  }
  peak_bytes_ = std::max(peak_bytes_, busy);

  // What the blocks may have beyond their need, without making a later one of this entry wait.
  std::size_t slack = std::min(entry_limit(geometry) - waiting, geometry.capacity - busy);
  try {
    // Reuse comes first for all, as growing frees idle blocks.
    bool complete = true;
    for (BlockRef& ref : refs) complete &= ref.index != no_block || reuse(ref, slack);
    if (complete) return true;
    for (BlockRef& ref : refs) {
      if (ref.index != no_block) continue;
      const std::size_t least = align_up(ref.bytes, page_);
      const std::size_t size = std::min(size_class(least), least + slack);
      slack -= size - least;
      grow(ref, size);
    }
  } catch (...) {
    give_back(refs);
    throw;
  }
  return true;
}

bool BlockPool::reuse(BlockRef& ref, std::size_t& slack) {
  const std::size_t least = align_up(ref.bytes, page_);
  std::size_t most = least + std::min(least, slack);
  auto best = idle_.end();
  for (auto each = idle_.begin(); each != idle_.end(); ++each) {
    const std::size_t size = blocks_[*each].size;
    if (size < least || size > most) continue;
    if (best != idle_.end() && size == most && size <= most_rested_bytes) continue;
    best = each;
    most = size;
  }
  if (best == idle_.end()) return false;

  if (!blocks_[*best].mapping) map(*best);
  ref.index = *best;
  idle_.erase(best);
  slack -= most - least;
  return true;
}

void BlockPool::grow(BlockRef& ref, std::size_t size) {
  const std::size_t allowed = std::min<std::size_t>(
      segment_.geometry().capacity, std::max(idle_allowance * peak_bytes_, always_kept_bytes));
  while (!idle_.empty() && (total_bytes_ + size > allowed || count_ == blocks_per_lane)) {
    free_oldest_idle();
  }

  const auto unused = std::find_if(blocks_.begin(), blocks_.end(),
                                   [](const Block& block) { return block.size == 0; });
  const auto index = static_cast<std::uint32_t>(unused - blocks_.begin());
  *unused = {.size = size, .cell = free_cell(size), .entry = 0, .mapping = nullptr};
  total_bytes_ += size;
  ++count_;

  // Listed before its pages exist, so that a successor can free them whenever this process dies.
  BlockSlot& slot = lane_.blocks[index];
  slot.holders.store(0, std::memory_order_relaxed);
  slot.cell.store(unused->cell, std::memory_order_relaxed);
  // Pairs with the acquire in a successor's constructor.
  slot.size.store(size, std::memory_order_release);
  while (true) {
    try {
      map(index);
      ref.index = index;
      return;
    } catch (const std::exception&) {
      if (idle_.empty()) {
        free(index);
        throw;
      }
      while (!idle_.empty()) free_oldest_idle();
    }
  }
}

std::uint32_t BlockPool::free_cell(std::size_t size) const {
  std::bitset<blocks_per_lane> taken;
  for (const Block& block : blocks_) {
    if (block.size != 0 && cell_bytes(block.size) == cell_bytes(size)) taken.set(block.cell);
  }
  std::uint32_t cell = 0;
  while (taken.test(cell)) ++cell;
  return cell;
}

void BlockPool::map(std::uint32_t index) {
  Block& block = blocks_[index];
  Atomic64& generation = lane_.blocks[index].generation;
  // It is zero in a new block, and in one that a predecessor died freeing.
  if (generation.load(std::memory_order_relaxed) == 0) {
    generation.store(lane_.control->block_generation.fetch_add(1, std::memory_order_relaxed) + 1,
                     std::memory_order_relaxed);
  }
  block.mapping =
      segment_.map(offset_of(block), block.size, generation.load(std::memory_order_relaxed),
                   Access::read_write, Pages::allocate);
}

void BlockPool::give_back(std::span<const BlockRef> refs) noexcept {
  for (const BlockRef& ref : refs) {
    if (ref.index != no_block && !blocks_[ref.index].draft_dropped) idle_.push_back(ref.index);
  }
}

void BlockPool::hand_over(std::span<const BlockRef> refs, std::uint64_t entry,
                          std::uint32_t holders) noexcept {
  for (const BlockRef& ref : refs) {
    BlockSlot& slot = lane_.blocks[ref.index];
    if (blocks_[ref.index].draft_dropped) {
      end_draft(blocks_[ref.index]);
      std::erase(drafts_, ref.index);
    }
    blocks_[ref.index].entry = entry;
    slot.entry.store(entry, std::memory_order_relaxed);
    // Keeps the two in order for a successor, whose acquire is the taking of the lane's lock.
    slot.holders.store(holders, std::memory_order_release);
    busy_.push_back(ref.index);
  }
}

bool BlockPool::would_grow_early(std::size_t bytes, std::size_t entries,
                                 const Audience& audience) noexcept {
  const Load load = reclaim(audience);
  return load.waiting_entries >= entries && load.busy_bytes > load.waiting_bytes &&
         load.busy_bytes + drafted_bytes_ + bytes > total_bytes_;
}

void BlockPool::trim(const Audience& audience) noexcept {
  reclaim(audience);
  while (!idle_.empty()) free_oldest_idle();
}

void BlockPool::free_oldest_idle() noexcept {
  free(idle_.front());
  idle_.erase(idle_.begin());
}

void BlockPool::free(std::uint32_t index) noexcept {
  Block& block = blocks_[index];
  BlockSlot& slot = lane_.blocks[index];
  slot.generation.store(0, std::memory_order_relaxed);
  block.mapping.reset();
  segment_.free_pages(offset_of(block), block.size);
  slot.size.store(0, std::memory_order_relaxed);
  total_bytes_ -= std::exchange(block.size, 0);
  --count_;
}

std::size_t BlockPool::offset_of(const Block& block) const {
  return block_offset(segment_.geometry(), lane_.index, block.size, block.cell);
}

}  // namespace ringfeed::detail
