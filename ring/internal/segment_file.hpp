#pragma once

#include <sys/stat.h>

#include <optional>
#include <string>
#include <vector>

#include "descriptor.hpp"
#include "lane_rules.hpp"
#include "location.hpp"

namespace ringfeed::detail {

/// Whether a file starts like a segment, of whatever version and in whatever state.
bool has_segment_magic(const Descriptor& file);
/// Throws unless `file` has a sound header of this layout version. `label` names it in errors.
Geometry read_geometry(const Descriptor& file, const std::string& label);

/// What the file of a named channel is called, before the name.
inline constexpr std::string_view name_prefix = "ringfeed.";
constexpr Naming naming_of(Pattern pattern) {
  return pattern == Pattern::queue    ? Naming{"queue", "ringfeed-queue."}
         : pattern == Pattern::stream ? Naming{"stream", "ringfeed-stream."}
                                      : Naming{"channel", name_prefix};
}
/// Removes a channel's name unless some party holds a lock, and says whether it did. It also takes
/// one that is corrupt or of another version.
bool remove_unused_channel(const std::string& name);

/// Looks into a segment without joining it, consuming anything or taking a lock. It uses pread()
/// alone, as a mapping would fill the file's holes or raise SIGBUS. Every call gives a private
/// copy, and throws if the file ends too soon.
class SegmentFile {
 public:
  SegmentFile(Descriptor file, std::string label);

  const Geometry& geometry() const { return geometry_; }
  struct stat status() const;
  /// Whether anyone holds a lock on these bytes.
  bool is_locked(std::size_t first_byte, std::size_t bytes = 1) const;

  void read_header(Header& header) const { read(0, header); }
  void read_control(std::uint32_t lane, LaneControl& control) const {
    read(lane_offset(geometry_, lane), control);
  }
  std::vector<BlockSlot> block_table(std::uint32_t lane) const;
  /// Those of `count` entries from `first`. There are at most Geometry::slots.
  std::vector<Slot> slots(std::uint32_t lane, std::uint64_t first, std::size_t count) const;

  /// Nothing if it is not committed, or a later entry has taken its slot.
  std::optional<SlotBody> entry(std::uint32_t lane, std::uint64_t number) const;

  struct Record {
    std::vector<std::byte> bytes;  // Empty if it is in a block that is gone, or is over 8 MiB.
    std::vector<BlockRef> blocks;
  };
  /// Throws FormatError if `body` is unsound.
  Record record(std::uint32_t lane, const SlotBody& body) const;

  /// For what only a queue or a stream has.
  void read_bytes(std::size_t offset, MutableBytes room) const;
  template <class Part>
  void read(std::size_t offset, Part& part) const {
    read_bytes(offset, std::as_writable_bytes(std::span(&part, 1)));
  }

 private:
  Descriptor file_;
  std::string label_;
  Geometry geometry_;
};

}  // namespace ringfeed::detail
