#pragma once

#include <memory>
#include <vector>

#include <ringfeed/ring.hpp>

#include "loans.hpp"
#include "prefetch.hpp"

namespace ringfeed::detail {

struct EntryBlock {
  std::uint32_t label;
  std::size_t size;
  StorageRef lease;

  Bytes bytes() const { return {lease.bytes(), size}; }
};

/// An entry with all that the layer above needs. It holds a lease on each of its blocks.
struct FullEntry : ring::Entry {
  Part part = only_part;
  /// Whether its blocks may be kept for ever. If not, they may still be held for a while.
  bool keepable = true;
  std::vector<EntryBlock> blocks;
  StorageRef record_lease;  // If the record is in a block.
};

/// One receiver's progress through one lane, whose memory it does not trust.
class LaneReader {
 public:
  using Kind = ring::Entry::Kind;

  LaneReader(Segment& segment, std::uint32_t index, std::uint32_t seat, const Ringer& ringer,
             std::shared_ptr<Presence> seat_lock);
  LaneReader(const LaneReader&) = delete;
  LaneReader& operator=(const LaneReader&) = delete;
  ~LaneReader();

  std::uint32_t index() const { return lane_.index; }

  bool ready() const { return !paused_ && (suspect_ || lane_.committed(tail_)); }

  /// The next entry of a lane that is ready(). Throws LaneError if it is corrupt.
  const FullEntry& front() {
    if (!loaded_ && !load_small_record()) load();
    return entry_;
  }

  const FullEntry& loaded() const { return entry_; }

  void pop() noexcept {
    loaded_ = false;
    inside_record_ = entry_.kind == Kind::record && (entry_.part & last_part) == 0;
    if (entry_.kind != Kind::record) {
      open_ = entry_.kind == Kind::joined || entry_.kind == Kind::marker;
      suspect_ = false;
      if (entry_.kind == Kind::died) return;
    } else if (!inside_record_) {
      ++records_;
    }
    // Pairs with the acquire in Audience, after which the sender overwrites the entry.
    cursor_.tail.store(++tail_, std::memory_order_release);
    if (entry_.record_lease || !entry_.blocks.empty()) drop_leases();
    Bell& bell = *lane_.sender_bell;
    if (ringer_.is_asleep(bell) && tail_ >= bell.ring_at.load(std::memory_order_relaxed)) {
      Ringer::wake(bell);
    }
  }

  /// Reads the lane no more, tells its sender, and returns the error to report.
  LaneError refuse(std::string_view why);

  /// A paused lane is never ready.
  void set_paused(bool paused) { paused_ = paused || refused_; }

  /// Looks for what no bell announces: the sender's death, or a stamp that was overwritten.
  void probe(const Presence& presence);

  /// The entries and the records that have been committed and not consumed.
  std::size_t waiting_entries() const;
  std::size_t waiting_records() const;

 private:
  /// What load() does, for the commonest entry alone.
  bool load_small_record() {
    const Slot& slot = lane_.slot(tail_);
    const SlotBody body = slot.read();
    const std::size_t offset = body.position & lane_.ring_mask;
    if (body.kind != Kind::record || body.part != only_part || body.blocks != 0 || suspect_ ||
        !open_ || offset % record_alignment != 0 ||
        offset + body.record_bytes > std::size_t{lane_.ring_mask} + 1 ||
        slot.sequence.load(std::memory_order_relaxed) != static_cast<std::uint32_t>(records_))
        [[unlikely]] {
      return false;
    }
    prefetch_ahead();
    entry_.kind = Kind::record;
    entry_.part = only_part;
    entry_.sequence = records_;
    entry_.bytes = {lane_.ring + offset, body.record_bytes};
    return loaded_ = true;
  }

  // Only what is committed, or this would take lines that the sender is about to write.
  void prefetch_ahead() const {
    const std::uint64_t entry = tail_ + prefetch_distance;
    const Slot& slot = lane_.slot(entry);
    if (slot.stamp.load(std::memory_order_relaxed) != stamp_of(entry)) return;
    prefetch_to_read(lane_.ring + (slot.read().position & lane_.ring_mask));
    prefetch_to_read(&lane_.slot(entry + std::uint64_t{2} * prefetch_distance));
  }

  bool stamp_is_stray() const;
  void drop_leases() noexcept;
  void load();
  void load_committed();
  void load_blocks(const std::byte* refs, std::size_t count);

  Origin origin_;
  Segment& segment_;
  Lane lane_;
  Cursor& cursor_;
  std::uint32_t seat_;
  Ringer ringer_;
  std::shared_ptr<Presence> seat_lock_;
  std::shared_ptr<Loans> loans_;  // Made for the first block.
  std::vector<BlockRef> refs_;
  FullEntry entry_;
  std::uint64_t tail_ = 0;
  std::uint64_t records_ = 0;
  bool loaded_ = false;
  bool open_ = false;     // A sender has joined, and neither left nor died.
  bool suspect_ = false;  // probe() found something that load() must report.
  bool inside_record_ = false;
  bool stamp_lost_ = false;
  bool paused_ = false;
  bool refused_ = false;
};

}  // namespace ringfeed::detail
