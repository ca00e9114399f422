#pragma once

#include <array>
#include <atomic>
#include <memory>

#include <ringfeed/detail/storage.hpp>

#include "bell.hpp"
#include "byte_locks.hpp"
#include "chore.hpp"
#include "window.hpp"

namespace ringfeed::detail {

class Loans;

/// A block as one receiver sees it. A StorageRef to it is a lease.
class LentBlock final : public Storage {
 public:
  const std::shared_ptr<Mapping>& mapping() const { return mapping_; }

  /// A Window on the block of `lease`, to give to the application. With `writable`, a block that
  /// several receivers share is copied page by page as this one writes to it.
  static StorageRef window(const StorageRef& lease, bool writable, std::size_t offset = 0);

 private:
  friend class Loans;
  /// Of `view_`: it shows the block, or is in this loan's windows, or may have an earlier's writes.
  enum class View : std::uint8_t { clean, in_use, stale };

  void recycle() noexcept override;
  std::shared_ptr<Mapping> new_view(const Segment& segment) const;
  void clean_view() noexcept;

  std::uint32_t index_ = 0;
  std::uint64_t generation_ = 0;
  std::shared_ptr<Mapping> mapping_;
  std::shared_ptr<Mapping> view_;  // Copy-on-write. A queue or a stream keeps it from loan to loan.
  View view_is_ = View::clean;
  std::shared_ptr<Loans> loans_;  // Set while it is lent, as a lease may outlive its receiver.
  std::atomic<bool> lent_{false};
};

/// How one reader borrows.
struct Terms {
  std::uint32_t holder_bits;  // Those of a block's `holders` that it clears when done.
  Access access;              // Read-only if anyone else may read the block too.
};

/// One receiver's side of a lane's blocks. Leases may be dropped on any thread; all else belongs to
/// the receiver's.
class Loans : public std::enable_shared_from_this<Loans>, boost::noncopyable {
 public:
  /// `seat_lock` is kept until the last lease drops. It may be null.
  Loans(Segment& segment, Lane lane, Terms terms, const Ringer& ringer,
        std::shared_ptr<ByteLocks> seat_lock);
  ~Loans();

  /// Checks `ref`, which is not trusted, and maps its block.
  void prepare(const BlockRef& ref);
  /// Lends a block that has been prepared.
  StorageRef lend(const BlockRef& ref);

  /// Whether all that is lent now could be kept for ever, and the sender still go on.
  bool within_budget() const { return may_keep(segment_->geometry(), lent_bytes(), lent_blocks()); }
  std::size_t lent_bytes() const { return lent_bytes_.load(std::memory_order_relaxed); }
  std::size_t lent_blocks() const { return lent_blocks_.load(std::memory_order_relaxed); }
  std::size_t mapped_blocks() const { return mapped_blocks_; }

  /// Unmaps the blocks that the sender has freed, or all that are not lent.
  void forget_freed() noexcept { forget(false); }
  void forget_all() noexcept { forget(true); }

  /// Readies the views of blocks that have come back, so that their next loans need not.
  void clean_views() noexcept;

  /// Moves what the application has kept into private memory, which gives those blocks back.
  void recall() noexcept;

  /// From now on a lease that is dropped leaves its block held, for a successor to sort out.
  void disown() noexcept { disowned_.store(true, std::memory_order_relaxed); }
  /// The acquire pairs with the release in give_back().
  bool any_lent() const noexcept { return lent_blocks_.load(std::memory_order_acquire) != 0; }

 private:
  friend class LentBlock;
  // A stream's next publisher must never have to wait for a subscriber that is trimming.
  bool may_trim() const { return segment_->geometry().pattern != Pattern::stream; }
  bool trim_lane() noexcept;
  void unmap(LentBlock& block) noexcept;
  void give_back(LentBlock& block) noexcept;
  void forget(bool all) noexcept;
  bool is_freed(const LentBlock& block) const noexcept;
  bool is_lent(const LentBlock& block) const noexcept;

  Origin origin_;
  std::shared_ptr<Segment> segment_;
  Lane lane_;
  Terms terms_;
  Ringer ringer_;
  std::shared_ptr<ByteLocks> seat_lock_;
  std::size_t mapped_bytes_ = 0;
  std::size_t mapped_blocks_ = 0;
  std::atomic<std::size_t> lent_bytes_{0};
  std::atomic<std::size_t> lent_blocks_{0};
  std::array<LentBlock, blocks_per_lane> blocks_;
  std::atomic<bool> disowned_{false};
  Chore chore_{[this] { return trim_lane(); }};
};

}  // namespace ringfeed::detail
