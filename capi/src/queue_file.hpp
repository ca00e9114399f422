// The file behind one acltdt channel: this header, and after it the messages.
//
// A ring's lane has one sender and one seat for life. Here any handle in any process may send and
// receive, so they take turns, by locks on bytes of the file that the kernel drops with a process.
// One store of `head` commits a message and one of `tail` consumes it, so whoever has the turn may
// be killed at any instruction. Every atomic operation is sequentially consistent: next to the
// system calls, that is free.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "bell.hpp"
#include "byte_locks.hpp"
#include "mapping.hpp"

namespace ringfeed::detail::acltdt {

inline constexpr std::uint32_t max_capacity = 8192;

struct QueueHeader {
  struct Place {
    Atomic64 offset;
    Atomic64 size;
  };

  std::uint64_t magic;  // With the layout's version.
  Atomic32 capacity;    // Zero until a handle with a capacity has opened it.
  Atomic32 changes;     // A futex, for all who wait.
  Atomic64 head;        // Messages sent.
  Atomic64 tail;        // Messages received or dropped.
  Atomic64 extent;      // How far messages have ever reached.
  std::array<Place, max_capacity> places;
};

inline constexpr std::size_t first_message_offset = align_up(sizeof(QueueHeader), 4 * kib);

inline constexpr std::size_t sending_byte = 0;
inline constexpr std::size_t receiving_byte = 1;
/// Held while opening and leaving.
inline constexpr std::size_t door_byte = 2;
/// Each handle holds one from here on.
inline constexpr std::size_t first_handle_byte = 3;

/// One handle's share in the file. The last to leave removes it, and if that one was killed, the
/// next to come does.
class QueueFile : boost::noncopyable {
 public:
  QueueFile(std::uint32_t device, std::string_view name);
  ~QueueFile() { leave(); }

  const Descriptor& file() const { return file_; }
  QueueHeader& header() const { return *reinterpret_cast<QueueHeader*>(mapping_->data()); }
  std::size_t size() const { return static_cast<std::size_t>(file_.status().st_size); }

  void write(std::size_t offset, Bytes bytes) const;
  void read(std::size_t offset, MutableBytes bytes) const;
  [[noreturn]] void fail_corrupt() const;

  /// The file can still be used afterwards, by calls that were under way.
  void leave() noexcept;

 private:
  bool try_join();
  void initialise() const;

  std::string path_;
  std::string label_;
  Descriptor file_;
  std::optional<Mapping> mapping_;
  std::optional<ByteLocks> share_;
};

}  // namespace ringfeed::detail::acltdt
