#include "segment_file.hpp"

#include <cerrno>

#include "address.hpp"
#include "fail.hpp"
#include "text.hpp"

namespace ringfeed::detail {
namespace {

[[noreturn]] void fail_cut_off(const std::string& label, std::size_t end) {
  fail(Errc::corrupt_segment,
       "{} is corrupt or cut off: it ends before byte {}; copy all of it, or restart its receiver",
       label, end);
}

}  // namespace

bool has_segment_magic(const Descriptor& file) {
  std::uint64_t magic = 0;
  return pread(file.get(), &magic, sizeof magic, 0) == sizeof magic && magic == segment_magic;
}

Geometry read_geometry(const Descriptor& file, const std::string& label) {
  Preamble preamble{};
  const ssize_t got = pread(file.get(), &preamble, sizeof preamble, 0);
  if (preamble.magic != segment_magic) {
    fail(Errc::not_a_segment, "{} is not a ringfeed segment; remove it or choose another name",
         label);
  }
  if (got != sizeof preamble) fail_cut_off(label, sizeof preamble);
  if (preamble.version != layout_version) {
    fail(Errc::wrong_version,
         "{} has layout version {}, and this ringfeed uses {}; run the same release on both sides",
         label, preamble.version, layout_version);
  }
  if (!is_sound(preamble)) {
    fail(Errc::corrupt_segment, "the header of {} is corrupt; restart its receiver", label);
  }
  const std::size_t end = header_bytes(preamble.geometry);
  if (static_cast<std::size_t>(file.status().st_size) < end) fail_cut_off(label, end);
  return preamble.geometry;
}

bool remove_unused_channel(const std::string& name) {
  const Address address(name);
  const Descriptor file = address.is_name() ? address.find() : Descriptor();
  if (!file) fail(Errc::no_channel, "there is no channel named {} to remove", quote(name));
  if (!has_segment_magic(file)) {
    fail(Errc::not_a_segment, "{} is not a ringfeed segment, so it stays", address.label());
  }
  // With this lock, no receiver is replacing it meanwhile.
  ByteLocks locks(file);
  if (!locks.try_hold(name_byte) || locks.held_by_another(0, 0)) return false;
  address.remove(file, locks);
  return true;
}

SegmentFile::SegmentFile(Descriptor file, std::string label)
    : file_(std::move(file)), label_(std::move(label)), geometry_(read_geometry(file_, label_)) {}

struct stat SegmentFile::status() const {
  return file_.status();
}
bool SegmentFile::is_locked(std::size_t first_byte, std::size_t bytes) const {
  return detail::is_locked(file_, first_byte, bytes);
}

void SegmentFile::read_bytes(std::size_t offset, MutableBytes room) const {
  const ssize_t got = pread(file_.get(), room.data(), room.size(), static_cast<off_t>(offset));
  if (got < 0) fail_system(errno, "read " + label_);
  if (static_cast<std::size_t>(got) != room.size()) fail_cut_off(label_, offset + room.size());
}

std::vector<BlockSlot> SegmentFile::block_table(std::uint32_t lane) const {
  std::vector<BlockSlot> table(blocks_per_lane);
  read_bytes(lane_offset(geometry_, lane) + block_table_offset,
             std::as_writable_bytes(std::span(table)));
  return table;
}

std::vector<Slot> SegmentFile::slots(std::uint32_t lane, std::uint64_t first,
                                     std::size_t count) const {
  std::vector<Slot> slots(count);
  const std::size_t start = lane_offset(geometry_, lane) + slots_offset;
  const std::size_t index = first % geometry_.slots;
  const std::size_t before_end = std::min(count, geometry_.slots - index) * sizeof(Slot);
  const MutableBytes room = std::as_writable_bytes(std::span(slots));
  read_bytes(start + index * sizeof(Slot), room.first(before_end));
  if (before_end != room.size()) read_bytes(start, room.subspan(before_end));
  return slots;
}

std::optional<SlotBody> SegmentFile::entry(std::uint32_t lane, std::uint64_t number) const {
  const std::vector<Slot> slot = slots(lane, number, 1);
  return slot[0].commits(number) ? std::optional(slot[0].read()) : std::nullopt;
}

SegmentFile::Record SegmentFile::record(std::uint32_t lane, const SlotBody& body) const {
  if (const char* const fault = entry_fault(body, geometry_.ring_bytes)) {
    fail(Errc::malformed_message, "an entry is corrupt: {}", fault);
  }
  const std::size_t start =
      lane_offset(geometry_, lane) + ring_offset(geometry_) + body.position % geometry_.ring_bytes;
  Record record{std::vector<std::byte>(body.record_bytes), std::vector<BlockRef>(body.blocks)};
  read_bytes(start, record.bytes);
  read_bytes(start + refs_offset(body.record_bytes),
             std::as_writable_bytes(std::span(record.blocks)));
  if (record.blocks.empty() || record.blocks.back().label != BlockRef::the_record) return record;

  const BlockRef& ref = record.blocks.back();
  record.bytes.clear();
  if (ref.index >= blocks_per_lane || ref.bytes > 8 * mib) return record;
  BlockSlot block;
  read(lane_offset(geometry_, lane) + block_table_offset + ref.index * sizeof block, block);
  if (!is_valid_block(geometry_, block.size, block.place) || ref.bytes > block.size) return record;
  record.bytes.resize(ref.bytes);
  read_bytes(block_offset(geometry_, lane, block.place), record.bytes);
  return record;
}

}  // namespace ringfeed::detail
