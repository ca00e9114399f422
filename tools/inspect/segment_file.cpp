#include "segment_file.hpp"

#include <fcntl.h>

#include <cerrno>

#include "byte_locks.hpp"
#include "files.hpp"
#include "geometry.hpp"
#include "segment.hpp"

namespace ringfeed::tools {

// Merely opening a pipe or a device can disturb it, and a descriptor's number may have been reused.
Descriptor SegmentFile::open_plain(const std::string& path) {
  const Descriptor place(open(path.c_str(), O_PATH | O_CLOEXEC));
  struct stat status {};
  if (!place || fstat(place.get(), &status) != 0) return {};
  if (!S_ISREG(status.st_mode)) {
    fail(Errc::not_a_segment, "{} is not a plain file, so not a ringfeed segment", quote(path));
  }
  return Descriptor(open(place.self_path().c_str(), O_RDONLY | O_CLOEXEC));
}

SegmentFile::SegmentFile(Descriptor file, std::string label)
    : file_(std::move(file)), label_(std::move(label)) {
  if (!has_segment_magic(file_)) {
    fail(Errc::not_a_segment, "{} is not a ringfeed segment; for a saved message, use --file",
         label_);
  }
  Preamble preamble{};
  read_part(0, preamble);
  if (preamble.version != layout_version) {
    fail(Errc::wrong_version,
         "{} has layout version {}, and this inspect-ring reads {}; use the release that made it",
         label_, preamble.version, layout_version);
  }
  if (!is_sound(preamble)) {
    fail(Errc::corrupt_segment, "the header of {} is corrupt; restart its receiver", label_);
  }
  geometry_ = preamble.geometry;
}

struct stat SegmentFile::status() const {
  struct stat status {};
  if (fstat(file_.get(), &status) != 0) fail_on_file("examine", label_);
  return status;
}

void SegmentFile::read(std::size_t offset, MutableBytes room) const {
  const ssize_t got = pread(file_.get(), room.data(), room.size(), static_cast<off_t>(offset));
  if (got < 0) fail_on_file("read", label_);
  if (static_cast<std::size_t>(got) != room.size()) {
    fail(Errc::corrupt_segment, "{} is corrupt or cut off: it ends before byte {}; copy all of it",
         label_, offset + room.size());
  }
}

bool SegmentFile::is_locked(std::size_t first_byte, std::size_t bytes) const {
  return detail::is_locked(file_, first_byte, bytes);
}

}  // namespace ringfeed::tools
