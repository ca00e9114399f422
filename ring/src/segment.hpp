#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>

#include "cursor_snapshot.hpp"
#include "fork.hpp"
#include "mapping.hpp"
#include "segment_file.hpp"

namespace ringfeed::detail {

/// Whether pages are being asked for, or some other party says that they are there already.
enum class Pages { allocate, expect };

/// One lane's fixed part, mapped. It keeps alive all that it points to.
struct Lane {
  std::uint32_t index = 0;
  LaneControl* control = nullptr;
  BlockSlot* blocks = nullptr;
  Slot* slots = nullptr;
  std::byte* ring = nullptr;
  Bell* sender_bell = nullptr;
  std::uint32_t slot_mask = 0;
  std::uint32_t ring_mask = 0;
  std::shared_ptr<Mapping> lane_mapping;
  std::shared_ptr<Mapping> header_mapping;

  Slot& slot(std::uint64_t entry) const { return slots[entry & slot_mask]; }

  /// For the mapping of a block whose generation is now `value`.
  Generation generation_of(std::uint32_t block, std::uint64_t value) const {
    return {std::shared_ptr<const Atomic64>(lane_mapping, &blocks[block].generation), value};
  }

  /// The nth block of a committed entry that has no entry_fault(). It is not trusted.
  BlockRef ref(const SlotBody& body, std::size_t nth) const {
    return snapshot<BlockRef>(ring + (body.position & ring_mask) + refs_offset(body.record_bytes) +
                              nth * sizeof(BlockRef));
  }

  bool committed(std::uint64_t entry) const { return slot(entry).commits(entry); }

  /// The number of entries committed. The acquire pairs with a release in LaneWriter::append().
  std::uint64_t head() const {
    const std::uint64_t trailing = control->head.load(std::memory_order_acquire);
    return true_head(trailing, slot(trailing));
  }

  /// Only for the holder of the seat.
  Bookmark bookmark(std::uint32_t seat) const {
    const Cursor& cursor = control->cursors[seat];
    return Bookmark::unpack(cursor.bookmark.load(std::memory_order_relaxed),
                            cursor.tail.load(std::memory_order_relaxed),
                            control->records.load(std::memory_order_relaxed));
  }
};

/// A segment's file and its mappings. The parties in one process share them, which saves address
/// space and lets ThreadSanitizer see both sides. Thread-safe.
class Segment : public std::enable_shared_from_this<Segment> {
 public:
  /// Makes an empty file into a segment. `label` names it in errors, and `directory` is empty for
  /// a memfd.
  static std::shared_ptr<Segment> create(Descriptor file, const Geometry& geometry,
                                         std::string label, std::string directory);
  /// Checks that `file` is a segment of this layout version.
  static std::shared_ptr<Segment> open(Descriptor file, std::string label, std::string directory);

  const Descriptor& file() const { return file_; }
  const Geometry& geometry() const { return geometry_; }
  const std::string& label() const { return label_; }
  /// Whether any name leads to the file.
  bool has_name() const;
  /// For a named segment that has none any more. `outcome` says what cannot happen now.
  [[noreturn]] void fail_name_removed(const char* outcome) const;
  Header& header() const { return *reinterpret_cast<Header*>(header_->data()); }
  Bell& sender_bell(std::uint32_t lane) const {
    return reinterpret_cast<Bell*>(header_->data() + sizeof(Header))[lane];
  }
  /// A QueueHeader or a StreamHeader.
  template <class PatternHeader>
  PatternHeader& pattern_header() const {
    static_assert(sizeof(PatternHeader) <= pattern_header_bytes);
    return *reinterpret_cast<PatternHeader*>(header_->data() + pattern_header_offset(geometry_));
  }

  /// The acquire pairs with the release in a sender's claim of the lane.
  std::uint64_t lanes_in_use(std::size_t word) const {
    return header().lanes_in_use[word].load(std::memory_order_acquire);
  }
  bool lane_in_use(std::uint32_t lane) const {
    return (lanes_in_use(lane / 64) >> (lane % 64) & 1U) != 0;
  }

  Lane map_lane(std::uint32_t index, Pages pages);
  CursorSnapshot cursors(const Lane& lane, std::uint64_t head) const {
    if (geometry_.pattern != Pattern::channel) return {lane.control->oldest, head};
    if (geometry_.seats == 1) return {header().flags(), *lane.control, 1, head};
    while (true) {
      const SeatFlags flags = header().flags();
      const CursorSnapshot cursors(flags, *lane.control, geometry_.seats, head);
      // Pairs with the fence in Newcomer::attend(). A newcomer that this look has missed starts at
      // these cursors or later.
      full_fence();
      if (header().flags().retakings == flags.retakings) return cursors;
    }
  }

  /// Maps a range and faults it in, so that touching it cannot raise SIGBUS.
  std::shared_ptr<Mapping> map(std::size_t offset, std::size_t size, const Generation& generation,
                               Access access, Pages pages);
  /// Where the kernel cannot punch holes, as in gVisor, the pages stay for the next block there.
  void free_pages(std::size_t offset, std::size_t size) const noexcept;

 private:
  using Key = std::tuple<std::size_t, std::size_t, std::uint64_t, Access>;

  Segment(Descriptor file, const Geometry& geometry, std::string label, std::string directory,
          Pages pages);
  static std::shared_ptr<Segment> share(std::shared_ptr<Segment> segment);
  void allocate(std::size_t offset, std::size_t size) const;
  void populate(const Mapping& mapping, std::size_t offset, Pages pages) const;
  [[noreturn]] void fail_no_space(std::size_t size) const;

  Origin origin_;
  Descriptor file_;
  Geometry geometry_;
  std::string label_;
  std::string directory_;
  FileIdentity identity_;
  std::mutex mutex_;
  std::map<Key, std::weak_ptr<Mapping>> mappings_;
  std::shared_ptr<Mapping> header_;
};

}  // namespace ringfeed::detail
