#include "block_pool.hpp"

#include <algorithm>
#include <cassert>

#include "fail.hpp"
#include "text.hpp"
#include "window.hpp"

namespace ringfeed::detail {
namespace {

// What is left when half the blocks are lent, and an entry takes all that it may.
constexpr std::size_t max_drafts = blocks_per_lane / 2 - max_entry_blocks;

// Idle blocks are kept for reuse up to this many times the most that was in use.
constexpr std::size_t idle_allowance = 3;

// Of equal blocks up to this size, the longest idle is reused, as it has left the receiver's own
// cache. Of larger ones the last is, as it has not left the cache that the cores share.
constexpr std::size_t most_rested_bytes = 1 * mib;

}  // namespace

void trim_if_vacant(Segment& segment, const Lane& lane) noexcept {
  try {
    // A sender takes these two in the other order, so one sees the other.
    ByteLocks locks(segment.file());
    if (locks.held_by_another(lane_byte(lane.index)) || !locks.try_hold(trim_byte(lane.index)) ||
        locks.held_by_another(lane_byte(lane.index))) {
      return;
    }
    BlockPool(segment, lane).trim();
  } catch (const std::exception&) {
    // A corrupt lane's blocks go when the file does.
  }
}

BlockPool::BlockPool(Segment& segment, const Lane& lane)
    : segment_(segment), lane_(lane), page_(page_size()), blocks_(blocks_per_lane) {
  busy_.reserve(blocks_per_lane);
  idle_.reserve(blocks_per_lane);
  drafts_.reserve(max_drafts);
  const std::uint64_t head = lane.head();
  // A newcomer may come at any moment. A block that waits for a newcomer may lack its seat's bit,
  // and only reclaim() can tell.
  const bool is_broadcast =
      segment.geometry().pattern == Pattern::channel && segment.geometry().seats > 1;
  for (std::uint32_t index = 0; index < blocks_per_lane; ++index) {
    BlockSlot& slot = lane.blocks[index];
    Block& block = blocks_[index];
    // Pairs with the release in a predecessor's grow().
    block.size = slot.size.load(std::memory_order_acquire);
    if (block.size == 0) continue;
    block.place = slot.place.load(std::memory_order_relaxed);
    block.entry = slot.entry.load(std::memory_order_relaxed);
    if (!is_valid_block(segment.geometry(), block.size, block.place)) {
      fail(Errc::corrupt_segment, "the blocks of lane {} of {} are corrupt; restart its receiver",
           lane.index, segment.label());
    }
    if (block.entry >= head) slot.holders.store(0, std::memory_order_relaxed);
    const bool may_be_held = holders_of(index) != 0 || (is_broadcast && block.entry < head);
    (may_be_held ? busy_ : idle_).push_back(index);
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

// Whether a draft still shows the block's pages. StorageRef::users() acquires its last writes.
bool BlockPool::is_seen(Block& block) noexcept {
  if (block.window && (block.window.users() == 1 || block.mapping->is_private())) block.window = {};
  return static_cast<bool>(block.window);
}

// The chore may find a block whose entry is still being committed. That block stays busy.
BlockPool::Load BlockPool::reclaim(const CursorSnapshot& cursors) noexcept {
  reclaim_drafts();
  Load load;
  std::uint64_t last_waiting = ~std::uint64_t{0};
  std::erase_if(busy_, [&](std::uint32_t index) {
    const Block& block = blocks_[index];
    if (block.entry >= cursors.slowest() && block.entry < cursors.head()) {
      load.waiting_bytes += block.size;
      if (std::exchange(last_waiting, block.entry) != block.entry) ++load.waiting_entries;
    } else if (block.entry < cursors.head() && !cursors.holds(holders_of(index), block.entry)) {
      idle_.push_back(index);
      return true;
    }
    load.busy_bytes += block.size;
    return false;
  });
  return load;
}

void BlockPool::reclaim_drafts() noexcept {
  for (std::size_t nth = drafts_.size(); nth-- > 0;) {
    const std::uint32_t index = drafts_[nth];
    if (blocks_[index].window.users() != 1) continue;
    end_draft(index);
    idle_.push_back(index);
  }
}

void BlockPool::end_draft(std::uint32_t index) noexcept {
  assert(blocks_[index].is_draft && drafted_bytes_ >= blocks_[index].size);
  blocks_[index].is_draft = false;
  drafted_bytes_ -= blocks_[index].size;
  std::erase(drafts_, index);
}

std::size_t BlockPool::entry_room() noexcept {
  const std::lock_guard lock(mutex_);
  reclaim_drafts();
  return entry_limit(segment_.geometry()) - drafted_bytes_;
}

StorageRef BlockPool::draft(std::size_t bytes, const CursorSnapshot& cursors) {
  // A draft may be kept for ever, and the rest must do for any slice.
  const std::size_t spare = entry_room() - entry_limit(segment_.geometry()) / 2;
  const std::lock_guard lock(mutex_);
  BlockRef ref{.index = no_block, .label = 0, .bytes = bytes};
  if (bytes == 0 || drafts_.size() == max_drafts || bytes >= spare ||
      !find_blocks({&ref, 1}, cursors, false)) {
    return {};
  }
  Block& block = blocks_[ref.index];
  idle_.push_back(ref.index);  // Until it is certain to be a draft.
  if (block.size >= spare) return {};
  block.window = Window::open(segment_.shared_from_this(), block.mapping, {});
  idle_.pop_back();
  block.is_draft = true;
  drafts_.push_back(ref.index);
  drafted_bytes_ += block.size;
  return block.window;
}

std::optional<std::uint32_t> BlockPool::find_draft(const StorageRef& window) const noexcept {
  for (const std::uint32_t index : drafts_) {
    if (blocks_[index].window.get() == window.get()) return index;
  }
  return std::nullopt;
}

std::optional<std::uint32_t> BlockPool::block_of_draft(const StorageRef& window) noexcept {
  const std::lock_guard lock(mutex_);
  const std::optional<std::uint32_t> index = find_draft(window);
  return index && !blocks_[*index].mapping->is_private() ? index : std::nullopt;
}

void BlockPool::forfeit(const StorageRef& window) noexcept {
  const std::lock_guard lock(mutex_);
  if (const std::optional<std::uint32_t> index = find_draft(window)) {
    end_draft(*index);
    idle_.push_back(*index);
  }
}

bool BlockPool::take(std::span<BlockRef> refs, const CursorSnapshot& cursors, bool paced) {
  const std::lock_guard lock(mutex_);
  return find_blocks(refs, cursors, paced);
}

bool BlockPool::find_blocks(std::span<BlockRef> refs, const CursorSnapshot& cursors, bool paced) {
  const Geometry& geometry = segment_.geometry();
  const Load load = reclaim(cursors);
  std::size_t needed = drafted_bytes_;
  std::size_t blocks = busy_.size() + drafts_.size();
  for (const BlockRef& ref : refs) {
    if (ref.index != no_block) continue;
    needed += align_up(ref.bytes, page_);
    ++blocks;
  }

  const std::size_t waiting = load.waiting_bytes + needed;
  const std::size_t busy = load.busy_bytes + needed;
  if (waiting > entry_limit(geometry) || busy > geometry.capacity || blocks > blocks_per_lane ||
      (paced && paced_fill(geometry, load.waiting_entries, waiting) >= 1)) {
    return false;
  }
  peak_bytes_ = std::max(peak_bytes_, busy);
  // With some to spare, as how many are out at once varies, and so may their sizes.
  recent_bytes_[0] = std::max(recent_bytes_[0], busy + std::max(2 * needed, always_kept_bytes));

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
    make_idle(refs);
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
    if (size < least || size > most || is_seen(blocks_[*each])) continue;
    if (best != idle_.end() && size == most && size <= most_rested_bytes) continue;
    best = each;
    most = size;
  }
  if (best == idle_.end()) return false;

  if (!blocks_[*best].mapping || blocks_[*best].mapping->is_private()) map(*best);
  ref.index = *best;
  idle_.erase(best);
  slack -= most - least;
  return true;
}

void BlockPool::grow(BlockRef& ref, std::size_t size) {
  const Geometry& geometry = segment_.geometry();
  const std::size_t allowed = std::min<std::size_t>(
      geometry.capacity, std::max(idle_allowance * peak_bytes_, always_kept_bytes));
  // Pages that cannot be freed stay in the file, so blocks keep to its start while they can.
  std::size_t place = lowest_gap(size);
  while (!idle_.empty() && (total_bytes_ + size > allowed || count_ == blocks_per_lane ||
                            place + size > geometry.capacity)) {
    free_idle_over(total_bytes_ - 1);
    place = lowest_gap(size);
  }
  if (place + size > geometry.block_range) {
    fail(Errc::out_of_shared_memory,
         "kept batches leave no gap of {} in {}, which is small to suit `ulimit -f`; raise that, "
         "or keep fewer",
         format_size(size), segment_.label());
  }

  const auto unused = std::find_if(blocks_.begin(), blocks_.end(),
                                   [](const Block& block) { return block.size == 0; });
  assert(unused != blocks_.end());
  const auto index = static_cast<std::uint32_t>(unused - blocks_.begin());
  *unused = {.size = size, .place = place};
  total_bytes_ += size;
  ++count_;

  // Listed before its pages exist, so that a successor can free them whenever this process dies.
  BlockSlot& slot = lane_.blocks[index];
  slot.holders.store(0, std::memory_order_relaxed);
  slot.place.store(place, std::memory_order_relaxed);
  // Pairs with the acquire in a successor's constructor.
  slot.size.store(size, std::memory_order_release);
  while (true) {
    try {
      map(index);
      ref.index = index;
      watch();
      return;
    } catch (const std::exception&) {
      if (idle_.empty()) {
        free(index);
        throw;
      }
      free_idle_over(0);
    }
  }
}

std::size_t BlockPool::lowest_gap(std::size_t size) const {
  std::vector<std::pair<std::size_t, std::size_t>> taken;
  taken.reserve(count_);
  for (const Block& block : blocks_) {
    if (block.size != 0) taken.emplace_back(block.place, block.place + block.size);
  }
  std::ranges::sort(taken);
  std::size_t place = 0;
  for (const auto& [start, end] : taken) {
    if (start >= place + size) break;
    place = std::max(place, end);
  }
  return place;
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
      segment_.map(block_offset(segment_.geometry(), lane_.index, block.place), block.size,
                   lane_.generation_of(index, generation.load(std::memory_order_relaxed)),
                   Access::read_write, Pages::allocate);
}

void BlockPool::give_back(std::span<const BlockRef> refs) noexcept {
  const std::lock_guard lock(mutex_);
  make_idle(refs);
}

void BlockPool::make_idle(std::span<const BlockRef> refs) noexcept {
  for (const BlockRef& ref : refs) {
    if (ref.index != no_block && !blocks_[ref.index].is_draft) idle_.push_back(ref.index);
  }
}

void BlockPool::hand_over(std::span<const BlockRef> refs, std::uint64_t entry,
                          std::uint32_t holders) noexcept {
  const std::lock_guard lock(mutex_);
  for (const BlockRef& ref : refs) {
    assert(std::ranges::count(idle_, ref.index) == 0 && std::ranges::count(busy_, ref.index) == 0);
    BlockSlot& slot = lane_.blocks[ref.index];
    if (blocks_[ref.index].is_draft) end_draft(ref.index);
    blocks_[ref.index].entry = entry;
    slot.entry.store(entry, std::memory_order_relaxed);
    // Keeps the two in order for a successor, whose acquire is the taking of the lane's lock.
    slot.holders.store(holders, std::memory_order_release);
    busy_.push_back(ref.index);
  }
}

bool BlockPool::would_grow_early(std::size_t bytes, std::size_t entries,
                                 const CursorSnapshot& cursors) noexcept {
  const std::lock_guard lock(mutex_);
  const Load load = reclaim(cursors);
  return load.waiting_entries >= entries && load.busy_bytes > load.waiting_bytes &&
         load.busy_bytes + drafted_bytes_ + bytes > total_bytes_;
}

void BlockPool::trim() noexcept {
  const std::lock_guard lock(mutex_);
  reclaim(segment_.cursors(lane_, lane_.head()));
  free_idle_over(0);
}

void BlockPool::leave() noexcept {
  chore_.cancel();
  for (Block& block : blocks_) {
    if (block.window && block.window.users() != 1) Window::make_private(block.window);
    block.window = {};
  }
  drafts_.clear();
}

void BlockPool::watch() noexcept {
  if (total_bytes_ > always_kept_bytes) chore_.schedule();
}

// The chore: frees what has not been needed for two seconds.
bool BlockPool::free_surplus() noexcept {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return true;
  reclaim(segment_.cursors(lane_, lane_.head()));
  const std::size_t needed = std::max(recent_bytes_[0], recent_bytes_[1]);
  recent_bytes_ = {0, recent_bytes_[0]};
  if (total_bytes_ > needed) peak_bytes_ = std::min(peak_bytes_, needed);
  free_idle_over(needed);
  return total_bytes_ > always_kept_bytes;
}

// The longest idle go first.
void BlockPool::free_idle_over(std::size_t total_bytes) noexcept {
  while (total_bytes_ > total_bytes && !idle_.empty()) {
    free(idle_.front());
    idle_.erase(idle_.begin());
  }
}

void BlockPool::free(std::uint32_t index) noexcept {
  Block& block = blocks_[index];
  BlockSlot& slot = lane_.blocks[index];
  assert(block.size != 0 && !block.is_draft);
  if (is_seen(block)) Window::make_private(block.window);
  slot.generation.store(0, std::memory_order_relaxed);
  block.window = {};
  block.mapping.reset();
  segment_.free_pages(block_offset(segment_.geometry(), lane_.index, block.place), block.size);
  slot.size.store(0, std::memory_order_relaxed);
  total_bytes_ -= std::exchange(block.size, 0);
  --count_;
}

}  // namespace ringfeed::detail
