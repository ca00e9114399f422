// The ring on its own: records of bytes, from many processes to one or several.
//
//     ring::Reader reader("log");
//     Status status = ring::Writer("log").write(image.bytes());  // In any process.
//     for (; const ring::Entry* entry = reader.peek(no_wait); reader.pop()) use(entry->bytes);
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <ringfeed/detail/storage.hpp>
#include <ringfeed/error.hpp>
#include <ringfeed/sender_options.hpp>
#include <ringfeed/timeout.hpp>

namespace ringfeed::detail {
class LaneWriter;
class SeatReader;
}  // namespace ringfeed::detail

namespace ringfeed::ring {

/// Fixed when the segment is created. Limits are for each lane.
struct Options {
  /// The number of lanes, if the senders are known. Unset: they come and go, up to `max_senders`.
  std::optional<std::uint32_t> senders{};
  std::uint32_t max_senders = 256;
  /// The number of seats, 1 to 16. Each gets every record, and the slowest sets the pace.
  std::uint32_t receivers = 1;
  /// The most records that may wait. Unset: four; more if they are small, and two if huge.
  std::optional<std::uint32_t> depth{};
  /// The most bytes in blocks: half may wait and half be lent. Unset: a share of the memory.
  std::optional<std::size_t> capacity{};
  /// The permissions of the segment's file.
  unsigned mode = 0600;
};

/// The right to read a block in place. Copies share it; drop them in any order, on any thread.
class Lease {
 public:
  Lease() = default;
  Lease(detail::StorageRef block, std::size_t size) : block_(std::move(block)), size_(size) {}

  std::span<const std::byte> bytes() const noexcept { return {block_.bytes(), block_ ? size_ : 0}; }
  explicit operator bool() const noexcept { return static_cast<bool>(block_); }

 private:
  detail::StorageRef block_;
  std::size_t size_ = 0;
};

/// The next thing that happened in a lane.
struct Entry {
  enum class Kind : std::uint8_t {
    record,
    marker,  ///< From Writer::mark().
    joined,  ///< A writer took the lane.
    left,    ///< The writer was destroyed.
    died,    ///< The writer's process ended without destroying it.
  };

  Kind kind = Kind::record;
  std::uint32_t lane = 0;
  /// The number of records before this one in its lane.
  std::uint64_t sequence = 0;
  /// In shared memory, on a multiple of 64. It lasts until pop(), or as long as a lease on it.
  std::span<const std::byte> bytes{};
};

/// One sender's end. Use it on one thread at a time; only stop() may be called from any.
class Writer {
 public:
  /// `channel` is a name or a Reader's handle().
  explicit Writer(std::string_view channel, const SenderOptions& options = {});
  Writer(Writer&& other) noexcept;
  Writer& operator=(Writer&& other) noexcept;
  ~Writer();

  /// Room for a record of up to half the capacity, or nothing if the lane stayed full.
  [[nodiscard]] std::optional<std::span<std::byte>> reserve(std::size_t size,
                                                            Timeout timeout = forever);
  void commit();
  void discard() noexcept;

  /// Reserves, copies and commits. Returns `ok` or `full`.
  [[nodiscard]] Status write(std::span<const std::byte> record, Timeout timeout = forever);
  /// Commits a marker, for which a lane that is full of records still has room.
  [[nodiscard]] Status mark(Timeout timeout = forever);

  /// Makes this writer's calls, waiting or later, throw Stopped.
  void stop() noexcept;
  std::uint32_t lane() const noexcept;

 private:
  std::unique_ptr<detail::LaneWriter> writer_;
};

/// One receiver's end. Use it on one thread at a time; only stop() may be called from any.
class Reader {
 public:
  /// Creates the channel `name`, or an unnamed one if that is empty. Given the name or handle of a
  /// live channel, takes a spare seat in it instead. In a seat that another reader has left, it
  /// starts with the next entry that is committed.
  explicit Reader(std::string_view name, const Options& options = {});
  Reader(Reader&& other) noexcept;
  Reader& operator=(Reader&& other) noexcept;
  ~Reader();

  /// What a Writer in any process opens this channel by.
  const std::string& handle() const noexcept;

  /// The next entry, from the lanes in turn, or null if none came in time. It stays the next one
  /// until pop(). Throws LaneError, once, for a corrupt lane.
  const Entry* peek(Timeout timeout = forever);
  /// A lease on the bytes of that entry. It is empty if the record is small, or if so much is lent
  /// already that a sender could stall; copy the bytes then.
  Lease lease() const;
  void pop();

  /// Makes every writer throw Stopped, and peek() too once it has given all that was committed.
  void stop() noexcept;

 private:
  std::unique_ptr<detail::SeatReader> reader_;
};

}  // namespace ringfeed::ring
