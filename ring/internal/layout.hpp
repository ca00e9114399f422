// The segment format. Every byte that two processes share is declared here, but for Bell and Party,
// which bell.hpp has with their states, and what shared_layout.hpp adds for queues and streams.
//
// A segment is one sparse file, and a page is allocated before anyone maps it.
//
//   0               Header | a Bell for each lane's sender
//   lane_offset(0)  LaneControl | BlockSlot[512] | Slot[slots] | ring bytes     at its first claim
//   lane_offset(1)  ...
//   block_offset()  lane 0's blocks | lane 1's blocks | ...                     as they are needed
//
// A lane is a queue of *entries*. Entry n is described by Slot[n % slots]; its bytes in the ring
// start on a multiple of 64 and never wrap:
//
//   | the record, unless it is in a block | padding to 16 | a BlockRef for each block |
//
// The sender commits an entry by one release store, of the slot's stamp. A receiver consumes it by
// one release store, of its cursor. All else can be worked out from those, so either may be killed
// at any instruction.
//
// A lane's state is its last entry together with the lock on lane_byte():
//
//              lock, `joined`           `left`, unlock
//     unused ----------------->  open  ---------------->  vacant
//                                | ^ ^------------------------'  lock, `joined`
//        the kernel drops the    v |  lock, `joined`
//        lock of a dead process  dead
//
// A receiver reports a death when it has read a lane's last entry and finds it open but unlocked,
// or when it reads `joined` in a lane that is open.
//
// A receiver that may have a successor also keeps a *bookmark* in each lane, at or behind its
// cursor. The sender overwrites nothing from the bookmark on, and the successor starts there.
//
// A broadcast's seat can be taken again once its receiver has gone: see seat_reuse.hpp.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>

#include <ringfeed/ring.hpp>

#include "bell.hpp"
#include "bytes.hpp"

namespace ringfeed::detail {

/// The 64-bit count nearest to `near` that ends in these `bits` bits of `low`.
constexpr std::uint64_t widen(std::uint64_t low, unsigned bits, std::uint64_t near) {
  const auto ahead = static_cast<std::int64_t>((low - near) << (64 - bits)) >> (64 - bits);
  return near + static_cast<std::uint64_t>(ahead);
}

inline constexpr std::uint64_t segment_magic = 0x6465'6566'676e'6972;  // "ringfeed"
inline constexpr std::uint32_t layout_version = 3;

inline constexpr std::size_t record_alignment = 64;
/// Whatever is mapped starts on a multiple of this, or of the page size.
inline constexpr std::size_t largest_page = 64 * kib;

inline constexpr std::uint32_t max_lanes = 1024;
inline constexpr std::uint32_t max_seats = 16;
inline constexpr std::uint32_t blocks_per_lane = 512;
/// Half of a lane's blocks may be lent, and an entry must always find its own among the rest.
inline constexpr std::uint32_t max_entry_blocks = blocks_per_lane / 4;

// ---- The header --------------------------------------------------------------------------------

/// Who reads a segment's entries.
enum class Pattern : std::uint8_t {
  channel,  // Each seat reads them all.
  queue,    // One consumer takes each.
  stream,   // Subscribers read the last few, and are not waited for.
};

/// Written once, before anyone else can open the segment. Each party works from a checked copy.
struct Geometry {
  std::uint32_t lanes;
  std::uint32_t seats;
  std::uint32_t slots;          // A power of two.
  std::uint32_t ring_bytes;     // A power of two.
  std::uint32_t depth;          // Zero: automatic.
  std::uint16_t fixed_senders;  // 1 if every lane awaits a sender in every epoch.
  std::uint8_t ordered;         // For the layer above, as is `max_dataset`.
  Pattern pattern;
  std::uint64_t max_dataset;
  std::uint64_t capacity;
  std::uint64_t block_range;  // The bytes of the file in which one lane's blocks lie.
};

struct Preamble {
  std::uint64_t magic;
  std::uint32_t version;
  std::uint32_t checksum;  // Of the geometry.
  Geometry geometry;
};

/// Whether another receiver may take a seat when the one in it dies.
enum class Succession : std::uint32_t {
  none,
  possible,  // It keeps bookmarks, and is not flagged as dead when it dies.
  expected,  // It asked to take over itself, so the name should outlast it.
};

/// What a receiver has done with its records. For its stats and for tools; the ring never reads it.
struct Deliveries {
  Atomic64 datasets;
  Atomic64 payload_bytes;
  Atomic64 copied_bytes;
  Atomic64 device_bytes;
  Atomic64 device_copies;
  Atomic64 refused_pins;
  Atomic64 drain_cpu;  // One more than the CPU, or zero.
  std::array<char, 32> device_name;

  void reset() {
    for (Atomic64* total : {&datasets, &payload_bytes, &copied_bytes, &device_bytes, &device_copies,
                            &refused_pins, &drain_cpu}) {
      total->store(0, std::memory_order_relaxed);
    }
    device_name = {};
  }
};

/// Written by the seat's receiver, but for the ringing of its bell.
struct Seat {
  Bell bell;
  alignas(apart) Party party;
  Deliveries deliveries;
  Atomic32 abandoned;  // 1 if it closed with records that were consumed but never used.
  std::atomic<Succession> succession;
  Atomic32 staged_counts;  // 1 while staged bookmarks stand in for the others.
  Atomic32 turn;           // In an ordered channel, the turn_word() of the last record consumed.
  /// In a broadcast, odd while a newcomer must not copy the seat's place.
  Atomic32 changes;

  /// The stores of the change must be releases, so that none shows before this store does.
  void begin_change() {
    changes.store(changes.load(std::memory_order_relaxed) | 1U, std::memory_order_relaxed);
  }
  /// Pairs with the acquire in Newcomer::copy_place().
  void end_change() {
    changes.store((changes.load(std::memory_order_relaxed) | 1U) + 1, std::memory_order_release);
  }
};

/// A lane in the low half. The high half is zero before the first record of an epoch, and otherwise
/// its top bit is set and the rest are the low bits of the record's sequence number.
constexpr std::uint32_t turn_word(std::uint32_t lane, std::optional<std::uint64_t> sequence) {
  return lane | (sequence ? static_cast<std::uint32_t>(*sequence) | 0x8000U : 0) << 16U;
}

/// What has become of the seats. Bits are cleared only when a seat is taken again.
struct SeatFlags {
  std::uint16_t taken;
  std::uint16_t closed;  // Its receiver reads no more, but may still hold leases.
  std::uint16_t dead;    // It holds nothing, whatever the blocks say. Set by whoever notices.
  std::uint16_t stopped : 1;
  std::uint16_t retakings : 15 = 0;  // Tells a seat's last receiver from its next.

  std::uint32_t attending() const { return static_cast<std::uint32_t>(taken & ~closed & ~dead); }
  bool any_attending() const { return attending() != 0; }
};

struct Header {
  Preamble preamble;
  alignas(apart) Atomic64 seat_flags;
  /// A bit for each lane whose pages exist. Set by its senders.
  alignas(apart) std::array<Atomic64, max_lanes / 64> lanes_in_use;
  std::array<Seat, max_seats> seats;

  SeatFlags flags() const {
    return std::bit_cast<SeatFlags>(seat_flags.load(std::memory_order_acquire));
  }
  /// The release pairs with the acquire in flags().
  void raise(SeatFlags flags) {
    seat_flags.fetch_or(std::bit_cast<std::uint64_t>(flags), std::memory_order_acq_rel);
  }
  /// Does nothing if `change` returns false. The release pairs with the acquire in flags().
  template <class Change>
  bool change_flags(Change change) {
    for (std::uint64_t word = seat_flags.load(std::memory_order_acquire);;) {
      auto flags = std::bit_cast<SeatFlags>(word);
      if (!change(flags)) return false;
      if (seat_flags.compare_exchange_strong(word, std::bit_cast<std::uint64_t>(flags),
                                             std::memory_order_acq_rel)) {
        return true;
      }
    }
  }
};

// ---- A lane ------------------------------------------------------------------------------------

/// A lane's part in the current epoch, for a successor: see the channel's Epochs.
struct EpochNotes {
  bool has_begun : 1 = false;
  bool finished_last_epoch : 1 = false;
  bool died : 1 = false;
  bool aborted : 1 = false;
  bool spoils_epoch : 1 = false;
  std::uint8_t unused : 3 = 0;
};

/// Where a receiver's successor would start in a lane. One store moves it.
struct Bookmark {
  std::uint64_t entry = 0;
  std::uint64_t records = 0;  // Before that entry.
  bool open = false;          // The lane's state before that entry.
  std::uint8_t notes = 0;     // The low six bits of EpochNotes.

  static constexpr unsigned count_bits = 28;

  bool operator==(const Bookmark&) const = default;

  // 28, 28, 6 and 1 bits from the lowest, and one that is always set.
  constexpr std::uint64_t pack() const {
    constexpr std::uint64_t mask = (std::uint64_t{1} << count_bits) - 1;
    return (entry & mask) | (records & mask) << count_bits | std::uint64_t{notes} << 56U |
           std::uint64_t{open} << 62U | std::uint64_t{1} << 63U;
  }
  static Bookmark unpack(std::uint64_t word, std::uint64_t near_entry, std::uint64_t near_records) {
    if (word == 0) return {};
    return {widen(word, count_bits, near_entry),
            widen(word >> count_bits, count_bits, near_records), (word >> 62U & 1U) != 0,
            static_cast<std::uint8_t>(word >> 56U & 0x3fU)};
  }
};

/// Written by one seat's receiver.
struct alignas(apart) Cursor {
  Atomic64 tail;      // Entries consumed. Also zero while a newcomer finds its place.
  Atomic32 refused;   // 1 if the receiver found the lane corrupt, and reads it no more.
  Atomic64 bookmark;  // Zero if it keeps none.
  Atomic64 staged;    // The next bookmark, while those of several lanes move together; or zero.
  /// Zero, or one more than the first record that the bookmark had to pass before it was used.
  Atomic64 lost_from;
  /// In a broadcast, a Bookmark for newcomers. Only records have been consumed since.
  Atomic64 shown;
};

/// Written by the lane's sender, but for the cursors.
struct LaneControl {
  Party party;
  Atomic64 generation;        // Senders that have held the lane.
  Atomic64 block_generation;  // Blocks that have been created in it.
  // These trail the stamps by one entry at most.
  Atomic64 head;
  Atomic64 records;
  // For tools.
  Atomic64 bytes;
  Atomic64 reserved_since_ns;
  /// The first entry that the sender keeps. It stands in for the cursors in a queue or a stream,
  /// and for a newcomer's in a broadcast.
  Atomic64 oldest;
  std::array<Cursor, max_seats> cursors;
};

/// A long record may be committed in parts, with other lanes read in between. It counts when its
/// last part does; a part that is first abandons any record under way.
enum Part : std::uint8_t {
  middle_part = 0,
  first_part = 1,
  last_part = 2,
  only_part = first_part | last_part,
};

struct SlotBody {
  std::uint32_t position;      // Bytes of the ring used before the entry, modulo 2^32.
  std::uint32_t record_bytes;  // Those in the ring.
  std::uint32_t blocks;
  ring::Entry::Kind kind;  // Never `died`.
  Part part;

  bool ends_record() const { return kind == ring::Entry::Kind::record && (part & last_part) != 0; }

  // 32, 16, 8, 4 and 4 bits, from the lowest.
  constexpr std::uint64_t pack() const {
    return position | std::uint64_t{record_bytes} << 32U | std::uint64_t{blocks} << 48U |
           static_cast<std::uint64_t>(kind) << 56U | std::uint64_t{part} << 60U;
  }
  /// Whether `word` is of a whole record with no blocks, that starts where a record may.
  static bool is_small_record(std::uint64_t word) {
    constexpr std::uint64_t free_bits = (std::uint64_t{1} << 48U) - record_alignment;
    return (word & ~free_bits) == SlotBody{0, 0, 0, ring::Entry::Kind::record, only_part}.pack();
  }
  static SlotBody unpack(std::uint64_t word) {
    return {static_cast<std::uint32_t>(word), static_cast<std::uint16_t>(word >> 32U),
            static_cast<std::uint8_t>(word >> 48U),
            static_cast<ring::Entry::Kind>(word >> 56U & 0xfU), static_cast<Part>(word >> 60U)};
  }
};

constexpr std::uint32_t stamp_of(std::uint64_t entry) {
  return static_cast<std::uint32_t>(entry + 1);
}

/// Written by the sender. Four share a cache line, and a receiver polls the next one's stamp.
struct Slot {
  Atomic32 stamp;     // One more than the entry's number, modulo 2^32.
  Atomic32 sequence;  // Records before the entry, modulo 2^32.
  Atomic64 body;

  /// The acquire pairs with the release in LaneWriter::append().
  bool commits(std::uint64_t entry) const {
    return stamp.load(std::memory_order_acquire) == stamp_of(entry);
  }
  SlotBody read() const { return SlotBody::unpack(body.load(std::memory_order_relaxed)); }
};

struct BlockRef {
  /// The label of the block that holds the record itself. It comes last.
  static constexpr std::uint32_t the_record = 0xffff'ffff;

  std::uint32_t index;
  std::uint32_t label;  // Otherwise for the layer above.
  std::uint64_t bytes;
};

/// In a queue or a stream, the bit of `holders` that a commit sets. Readers add their own.
inline constexpr std::uint32_t kept_bit = 1U << 31U;

/// Written by the sender, but that each receiver clears its own bit in `holders`.
struct alignas(record_alignment) BlockSlot {
  Atomic32 holders;     // A bit for each seat, set before the commit. Zero: free.
  Atomic64 place;       // Where it starts in its lane's range.
  Atomic64 size;        // Zero: there is no such block.
  Atomic64 generation;  // Zero, or unique in the lane. It changes before the pages are freed.
  Atomic64 entry;       // The last that named it. One that was never committed holds nothing.
};

static_assert(sizeof(Preamble) == 64 && sizeof(Bell) == 128 && sizeof(Seat) == 384);
static_assert(sizeof(SeatFlags) == 8 && sizeof(Header) == 6528 && sizeof(LaneControl) == 2176);
static_assert(sizeof(Slot) == 16);
static_assert(sizeof(BlockRef) == 16 && sizeof(BlockSlot) == 64);

constexpr std::size_t refs_offset(std::size_t record_bytes) {
  return align_up(record_bytes, sizeof(BlockRef));
}

/// The bytes of the ring that an entry takes.
constexpr std::size_t footprint(std::size_t record_bytes, std::size_t blocks) {
  return align_up(refs_offset(record_bytes) + blocks * sizeof(BlockRef), record_alignment);
}

// ---- Offsets in the file -----------------------------------------------------------------------

inline constexpr std::size_t block_table_offset = sizeof(LaneControl);
inline constexpr std::size_t slots_offset =
    align_up(block_table_offset + blocks_per_lane * sizeof(BlockSlot), 4 * kib);

/// What a queue or a stream adds to the header, and a queue to each slot.
inline constexpr std::size_t pattern_header_bytes = 8 * kib;
inline constexpr std::size_t node_bytes = 32;

constexpr std::size_t pattern_header_offset(const Geometry& geometry) {
  return sizeof(Header) + geometry.lanes * sizeof(Bell);
}

constexpr std::size_t header_bytes(const Geometry& geometry) {
  return pattern_header_offset(geometry) +
         (geometry.pattern != Pattern::channel ? pattern_header_bytes : 0);
}

constexpr std::size_t ring_offset(const Geometry& geometry) {
  return slots_offset + geometry.slots * sizeof(Slot);
}

constexpr std::size_t nodes_offset(const Geometry& geometry) {
  return ring_offset(geometry) + geometry.ring_bytes;
}

constexpr std::size_t lane_bytes(const Geometry& geometry) {
  return nodes_offset(geometry) +
         (geometry.pattern == Pattern::queue ? geometry.slots * node_bytes : 0);
}

constexpr std::size_t lane_offset(const Geometry& geometry, std::uint32_t lane) {
  return align_up(header_bytes(geometry), largest_page) +
         lane * align_up(lane_bytes(geometry), largest_page);
}

constexpr std::size_t block_offset(const Geometry& geometry, std::uint32_t lane,
                                   std::size_t place) {
  return lane_offset(geometry, geometry.lanes) + lane * geometry.block_range + place;
}

// ---- Locks on bytes of the file
// -------------------------------------------------------------------

/// Held by a receiver until it closes, and by a sender. The last to let go removes the name.
constexpr std::size_t open_seat_byte(std::uint32_t seat) { return seat; }
constexpr std::size_t lane_byte(std::uint32_t lane) { return max_seats + lane; }
inline constexpr std::size_t party_bytes = lane_byte(max_lanes);
/// Held by a receiver until it has closed and dropped its last lease.
constexpr std::size_t held_seat_byte(std::uint32_t seat) { return party_bytes + seat; }
/// Held while removing the name, taking over under it, or taking a seat again.
inline constexpr std::size_t name_byte = held_seat_byte(max_seats);
/// Held by a receiver while it frees a vacant lane's blocks. A sender that has just come waits.
constexpr std::size_t trim_byte(std::uint32_t lane) { return name_byte + 1 + lane; }

}  // namespace ringfeed::detail
