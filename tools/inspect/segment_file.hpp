#pragma once

#include <sys/stat.h>

#include <string>
#include <utility>

#include "descriptor.hpp"
#include "layout.hpp"
#include "words.hpp"

namespace ringfeed::tools {

using Identity = std::pair<dev_t, ino_t>;

inline Identity identity_of(const struct stat& status) { return {status.st_dev, status.st_ino}; }

/// A segment that is read with pread() alone. A mapping would fill its holes, or raise SIGBUS.
class SegmentFile {
 public:
  /// Opens a plain file for reading, and no other kind. Sets errno if it returns nothing.
  static Descriptor open_plain(const std::string& path);

  /// Throws unless `file` has a sound header of this layout version.
  SegmentFile(Descriptor file, std::string label);

  const Geometry& geometry() const { return geometry_; }
  struct stat status() const;

  /// Throws if the file ends too soon.
  void read(std::size_t offset, MutableBytes room) const;

  /// Fills a part of the format, whose atomics then hold a private copy.
  template <class Part>
  void read_part(std::size_t offset, Part& part) const {
    read(offset, std::as_writable_bytes(std::span(&part, 1)));
  }

  /// Whether anyone holds a lock on these bytes. It takes none. Zero bytes means all.
  bool is_locked(std::size_t first_byte, std::size_t bytes = 1) const;

 private:
  Descriptor file_;
  std::string label_;
  Geometry geometry_{};
};

}  // namespace ringfeed::tools
