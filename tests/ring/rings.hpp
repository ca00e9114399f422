#pragma once

#include <sys/stat.h>

#include <ringfeed/ring.hpp>

#include "address.hpp"
#include "support/testing.hpp"

using ring::Reader;
using ring::Writer;
using Kind = ring::Entry::Kind;

namespace test {

inline void put(Writer& writer, std::size_t size, std::uint64_t seed) {
  const auto room = writer.reserve(size, patience);
  expect(room.has_value(), "the lane has room");
  fill(*room, seed);
  writer.commit();
}

/// The next entry but for joinings. It is not popped.
inline const ring::Entry& next(Reader& reader) {
  while (true) {
    const ring::Entry* const entry = reader.peek(patience);
    expect(entry != nullptr, "an entry arrives");
    if (entry->kind != Kind::joined) return *entry;
    reader.pop();
  }
}

inline Kind pop_kind(Reader& reader) {
  const Kind kind = next(reader).kind;
  reader.pop();
  return kind;
}

/// Pops the next entry, and says whether it was this record.
inline bool got(Reader& reader, std::size_t size, std::uint64_t seed) {
  const ring::Entry& entry = next(reader);
  const bool right = entry.kind == Kind::record && is_pattern(entry.bytes, size, seed);
  reader.pop();
  return right;
}

/// Pops the next record and keeps it, if it may be kept.
inline ring::Lease keep(Reader& reader) {
  next(reader);
  ring::Lease lease = reader.lease();
  reader.pop();
  return lease;
}

/// How many records of this size go in without waiting.
inline std::size_t fill_lane(Writer& writer, std::size_t size) {
  std::size_t count = 0;
  while (writer.write(pattern(size, count), no_wait) == Status::ok) ++count;
  return count;
}

/// The segment behind a handle, for looking inside it or damaging it.
inline std::shared_ptr<detail::Segment> segment_of(const std::string& handle) {
  const detail::Address address(handle);
  return address.open(address.find());
}

inline std::size_t memory_of(const detail::Segment& segment) {
  struct stat status {};
  fstat(segment.file().get(), &status);
  return static_cast<std::size_t>(status.st_blocks) * 512;
}

}  // namespace test
