#include "loans.hpp"

#include <sys/mman.h>

#include <cassert>

#include "block_pool.hpp"
#include "fail.hpp"

namespace ringfeed::detail {

void LentBlock::recycle() noexcept {
  const std::shared_ptr<Loans> loans = std::move(loans_);  // It may be the last owner of this.
  loans->give_back(*this);
}

StorageRef LentBlock::window(const StorageRef& lease, bool writable, std::size_t offset) {
  auto& block = *static_cast<LentBlock*>(lease.get());
  const std::shared_ptr<Segment>& segment = block.loans_->segment_;
  if (!writable || block.mapping_->access() != Access::read_only)
    return Window::open(segment, block.mapping_, lease, offset);
  if (segment->geometry().pattern == Pattern::channel)
    return Window::open(segment, block.new_view(*segment), lease, offset);
  block.clean_view();
  if (!block.view_) block.view_ = block.new_view(*segment);
  block.view_is_ = View::in_use;
  return Window::open(segment, block.view_, lease, offset);
}

std::shared_ptr<Mapping> LentBlock::new_view(const Segment& segment) const {
  auto view = std::make_shared<Mapping>(segment.file(), mapping_->offset(),
                                        mapping_->bytes().size(), Access::copy_on_write);
  madvise(view->data(), view->bytes().size(), populate_read);
  return view;
}

void LentBlock::clean_view() noexcept {
  if (view_is_ != View::stale) return;
  view_is_ = View::clean;
  if (view_->is_private() || !view_->discard_writes()) view_.reset();
}

Loans::Loans(Segment& segment, Lane lane, Terms terms, const Ringer& ringer,
             std::shared_ptr<ByteLocks> seat_lock)
    : segment_(segment.shared_from_this()),
      lane_(std::move(lane)),
      terms_(terms),
      ringer_(ringer),
      seat_lock_(std::move(seat_lock)) {}

Loans::~Loans() {
  chore_.cancel();
  // A batch that is kept in another lane keeps the whole file with it.
  if (!origin_.inherited() && may_trim() && !segment_->header().flags().any_attending()) {
    trim_if_vacant(*segment_, lane_);
  }
}

// The chore. A sender frees its own idle blocks, but may leave before they come back.
bool Loans::trim_lane() noexcept {
  trim_if_vacant(*segment_, lane_);
  std::size_t total = 0;
  for (const BlockSlot& slot : std::span(lane_.blocks, blocks_per_lane)) {
    total += slot.size.load(std::memory_order_relaxed);
  }
  return total > always_kept_bytes;
}

// The acquire pairs with the release in give_back().
bool Loans::is_lent(const LentBlock& block) const noexcept {
  return block.lent_.load(std::memory_order_acquire);
}

void Loans::prepare(const BlockRef& ref) {
  if (ref.index >= blocks_per_lane || is_lent(blocks_[ref.index])) {
    fail(Errc::corrupt_segment, "it names block {}, which is lent or does not exist", ref.index);
  }
  LentBlock& block = blocks_[ref.index];
  const BlockSlot& slot = lane_.blocks[ref.index];
  const std::uint64_t generation = slot.generation.load(std::memory_order_relaxed);
  if (block.mapping_ && block.mapping_->is_private()) {
    block.mapping_->retire();
    unmap(block);
  }
  if (!block.mapping_ || generation != block.generation_) {
    const Geometry& geometry = segment_->geometry();
    const std::size_t size = slot.size.load(std::memory_order_relaxed);
    const std::size_t place = slot.place.load(std::memory_order_relaxed);
    forget_freed();
    // A block that is being freed may still be counted, but never a second capacity of them.
    if (!is_valid_block(geometry, size, place) || block.mapping_ ||
        mapped_bytes_ + size > 2 * geometry.capacity) {
      fail(Errc::corrupt_segment, "block {} lies outside its lane", ref.index);
    }
    block.mapping_ =
        segment_->map(block_offset(geometry, lane_.index, place), size,
                      lane_.generation_of(ref.index, generation), terms_.access, Pages::expect);
    block.index_ = ref.index;
    block.generation_ = generation;
    block.set_address(block.mapping_->data());
    mapped_bytes_ += size;
    ++mapped_blocks_;
    if (mapped_bytes_ > always_kept_bytes && may_trim()) chore_.schedule();
  }
  if (ref.bytes > block.mapping_->bytes().size()) {
    fail(Errc::corrupt_segment, "it names {} bytes of block {}, which has {}", ref.bytes, ref.index,
         block.mapping_->bytes().size());
  }
}

StorageRef Loans::lend(const BlockRef& ref) {
  LentBlock& block = blocks_[ref.index];
  if (is_lent(block) || !block.mapping_ || ref.bytes > block.mapping_->bytes().size()) {
    fail(Errc::corrupt_segment, "block {} is named twice, or changed while it was read", ref.index);
  }
  block.lent_.store(true, std::memory_order_relaxed);
  block.loans_ = shared_from_this();
  lent_bytes_.fetch_add(block.mapping_->bytes().size(), std::memory_order_relaxed);
  lent_blocks_.fetch_add(1, std::memory_order_relaxed);
  return StorageRef(block);
}

void Loans::give_back(LentBlock& block) noexcept {
  if (origin_.inherited()) return;
  assert(is_lent(block));
  Atomic32& holders = lane_.blocks[block.index_].holders;
  lent_bytes_.fetch_sub(block.mapping_->bytes().size(), std::memory_order_relaxed);
  if (block.view_is_ == LentBlock::View::in_use) block.view_is_ = LentBlock::View::stale;
  // Pairs with the acquire in is_lent(). From here on the block is the receiver thread's again.
  block.lent_.store(false, std::memory_order_release);
  // Pairs with the acquire in BlockPool::holders_of().
  if (!disowned_.load(std::memory_order_relaxed)) {
    holders.fetch_and(~terms_.holder_bits, std::memory_order_release);
  }
  // Pairs with the acquire in any_lent().
  lent_blocks_.fetch_sub(1, std::memory_order_release);
  ringer_.ring(*lane_.sender_bell);
}

void Loans::recall() noexcept {
  if (!any_lent()) return;
  Window::make_leases_private([this](const StorageRef& lease) {
    return static_cast<const LentBlock*>(lease.get())->loans_.get() == this;
  });
}

void Loans::clean_views() noexcept {
  std::size_t left = mapped_blocks_;
  for (auto block = blocks_.begin(); left != 0; ++block) {
    if (!block->mapping_) continue;
    --left;
    // Reading a block that has been freed would give it pages again.
    if (!is_lent(*block) && !is_freed(*block)) block->clean_view();
  }
}

bool Loans::is_freed(const LentBlock& block) const noexcept {
  return lane_.blocks[block.index_].generation.load(std::memory_order_relaxed) != block.generation_;
}

void Loans::forget(bool all) noexcept {
  for (LentBlock& block : blocks_) {
    if (!block.mapping_ || is_lent(block)) continue;
    if (is_freed(block)) {
      block.mapping_->retire();
    } else if (!all) {
      continue;
    }
    unmap(block);
  }
}

void Loans::unmap(LentBlock& block) noexcept {
  mapped_bytes_ -= block.mapping_->bytes().size();
  --mapped_blocks_;
  block.mapping_.reset();
  block.view_.reset();
  block.view_is_ = LentBlock::View::clean;
}

}  // namespace ringfeed::detail
