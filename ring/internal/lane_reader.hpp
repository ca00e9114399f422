#pragma once

#include <cassert>
#include <memory>
#include <optional>
#include <vector>

#include "../src/loans.hpp"
#include "../src/seat_claim.hpp"
#include "copy.hpp"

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

  void drop_leases() noexcept {
    blocks.clear();
    record_lease = {};
  }
  /// Borrows these blocks, of which there is one at least. They are not trusted.
  void borrow(Loans& loans, std::span<const BlockRef> refs);
};

/// Copies out the references to a committed entry's blocks. It has no entry_fault().
void read_refs(const Lane& lane, const SlotBody& body, std::vector<BlockRef>& refs);

/// One receiver's progress through one lane, whose memory it does not trust.
class LaneReader : boost::noncopyable {
 public:
  using Kind = ring::Entry::Kind;

  LaneReader(Segment& segment, std::uint32_t index, std::uint32_t seat, const Ringer& ringer,
             std::shared_ptr<ByteLocks> seat_lock);
  ~LaneReader();

  std::uint32_t index() const { return lane_.index; }

  bool ready() const { return !paused_ && (suspect_ || lane_.committed(tail_)); }

  /// Whether it is being read, and by its entries so far has a sender.
  bool expects_entries() const { return open_ && !paused_; }

  /// The next entry of a lane that is ready(). Throws LaneError if it is corrupt.
  const FullEntry& front();
  /// Consumes that entry.
  void pop() noexcept;

  const FullEntry& loaded() const { return entry_; }

  /// Whether the loaded entry is a whole record with no blocks.
  bool holds_small_record() const {
    return entry_.kind == Kind::record && entry_.part == only_part && !entry_.record_lease &&
           entry_.blocks.empty();
  }

  /// Call before reading, in a seat that was taken again.
  void start_late(const Bookmark& place, const Missed& missed) noexcept;
  /// Whether the next entry is among those missed. Such a record comes without its blocks.
  bool is_catching_up() const { return tail_ < missed_.entries; }
  std::uint64_t missed_records() const { return missed_.records; }
  /// Pairs with the acquire in a newcomer's place_in_lane().
  void show(std::uint8_t notes) noexcept {
    cursor_.shown.store(here(notes).pack(), std::memory_order_release);
  }

  /// Call before reading, in a seat that keeps bookmarks.
  void start_at_bookmark() noexcept;
  Bookmark here(std::uint8_t notes) const { return {tail_, records_, open_, notes}; }
  /// Pairs with the acquire in CursorSnapshot, after which the sender overwrites what is before it.
  void save(const Bookmark& bookmark) noexcept {
    cursor_.bookmark.store(bookmark.pack(), std::memory_order_release);
    if (ringer_.may_sleep(*lane_.sender_bell)) ring_sender();
  }
  /// After what came before, for a successor, whose acquire is the taking of the seat's lock.
  void stage(std::uint64_t packed) noexcept {
    cursor_.staged.store(packed, std::memory_order_release);
  }

  /// The first record that may be before the bookmark and yet unused, if any.
  std::optional<std::uint64_t> first_lost() const noexcept {
    const std::uint64_t word = cursor_.lost_from.load(std::memory_order_relaxed);
    return word != 0 ? std::optional(word - 1) : std::nullopt;
  }
  /// Call before save(), whose release keeps the two in order.
  void set_first_lost(std::optional<std::uint64_t> sequence) noexcept {
    cursor_.lost_from.store(sequence ? *sequence + 1 : 0, std::memory_order_relaxed);
  }
  /// Whether a successor would be given any record of this lane, or told of one.
  bool leaves_records() const noexcept {
    return first_lost() ||
           lane_.bookmark(seat_).records != lane_.control->records.load(std::memory_order_relaxed);
  }
  /// Null until it has had a block.
  const std::shared_ptr<Loans>& loans() const { return loans_; }

  /// Reads the lane no more, tells its sender, and returns the error to report.
  LaneError refuse(std::string_view why);

  /// After front() has thrown that error, makes the next front() throw it again.
  void postpone_refusal() noexcept { refused_ = paused_ = false; }

  /// A paused lane is never ready.
  void set_paused(bool paused) { paused_ = paused || refused_; }

  /// Looks for what no bell announces: the sender's death, or a stamp that was overwritten.
  void probe(const ByteLocks& locks);

  /// The entries and the records that have been committed and not consumed.
  std::size_t waiting_entries() const;
  std::size_t waiting_records() const;

 private:
  friend struct FastPath;

  void advance() noexcept;
  [[gnu::noinline]] void ring_sender() const noexcept;

  /// What load() does, for the commonest entry alone.
  bool load_small_record() noexcept {
    if (suspect_ || !open_ || !load_another_small_record()) return false;
    entry_.kind = Kind::record;
    entry_.part = only_part;
    return true;
  }

  /// After a small record, loads the next entry if that is one too.
  [[gnu::always_inline]] bool load_another_small_record() noexcept {
    const std::uint64_t tail = tail_;
    const std::uint64_t records = records_;
    const Slot& slot = lane_.slot(tail);
    if (!slot.commits(tail)) return false;
    const std::uint64_t word = slot.body.load(std::memory_order_relaxed);
    const SlotBody body = SlotBody::unpack(word);
    const std::size_t offset = body.position & lane_.ring_mask;
    if (!SlotBody::is_small_record(word) ||
        offset + body.record_bytes > std::size_t{lane_.ring_mask} + 1 ||
        slot.sequence.load(std::memory_order_relaxed) != static_cast<std::uint32_t>(records))
        [[unlikely]] {
      return false;
    }
    const Bytes bytes(lane_.ring + offset, body.record_bytes);
    entry_.sequence = records;
    entry_.bytes = bytes;
    return loaded_ = true;
  }

  void start_at(const Bookmark& place) noexcept;
  bool stamp_is_stray() const;
  void drop_leases() noexcept;
  void load();
  void load_committed();
  void load_blocks(const SlotBody& body);

  Origin origin_;
  Segment& segment_;
  Lane lane_;
  Cursor& cursor_;
  std::uint32_t seat_;
  Ringer ringer_;
  std::shared_ptr<ByteLocks> seat_lock_;
  std::shared_ptr<Loans> loans_;  // Made for the first block.
  std::vector<BlockRef> refs_;
  FullEntry entry_;
  std::uint64_t tail_ = 0;
  std::uint64_t records_ = 0;
  Missed missed_;
  bool loaded_ = false;
  bool open_ = false;     // A sender has joined, and neither left nor died.
  bool suspect_ = false;  // probe() found something that load() must report.
  bool inside_record_ = false;
  bool stamp_lost_ = false;
  bool paused_ = false;
  bool refused_ = false;
  bool is_late_ = false;
};

// ---- The consume -------------------------------------------------------------------------------

inline const FullEntry& LaneReader::front() {
  if (!loaded_ && !load_small_record()) load();
  return entry_;
}

inline void LaneReader::pop() noexcept {
  assert(loaded_);
  loaded_ = false;
  inside_record_ = entry_.kind == Kind::record && (entry_.part & last_part) == 0;
  if (entry_.kind != Kind::record) {
    open_ = entry_.kind == Kind::joined || entry_.kind == Kind::marker;
    suspect_ = false;
    if (entry_.kind == Kind::died) return;  // No one committed it, so the cursor stays.
  } else if (!inside_record_) {
    ++records_;
  }
  advance();
  if (entry_.record_lease || !entry_.blocks.empty()) drop_leases();
  if (ringer_.may_sleep(*lane_.sender_bell)) ring_sender();
}

// This store consumes. Pairs with the acquire in CursorSnapshot, after which the sender overwrites
// the entry.
inline void LaneReader::advance() noexcept {
  cursor_.tail.store(++tail_, std::memory_order_release);
}

}  // namespace ringfeed::detail
