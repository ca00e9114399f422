#pragma once

#include <atomic>
#include <functional>

#include "deadline.hpp"
#include "queue_file.hpp"

namespace ringfeed::detail::acltdt {

/// One handle's end of a queue of messages between processes. Thread-safe.
class Queue {
 public:
  /// A `capacity` of zero leaves it to the others. The first that is given stands.
  Queue(std::uint32_t device, std::string_view name, std::uint32_t capacity);

  const QueueFile& file() const { return file_; }

  /// Has `write(offset)` put `size` bytes in the file. False if the time ran out.
  bool send(std::size_t size, const std::function<void(std::size_t)>& write, Timeout timeout);
  /// Has `read(offset, size)` take the oldest message, which stays if that throws.
  bool receive(const std::function<void(std::size_t, std::size_t)>& read, Timeout timeout);

  std::size_t size() const;
  void clear();

  /// Makes calls that wait, now or later, throw Stopped.
  void stop() noexcept;
  void leave() noexcept { file_.leave(); }

 private:
  template <class Ready, class Act>
  bool in_turn(std::size_t turn_byte, Timeout timeout, Ready ready, Act act);
  std::size_t find_room(std::size_t size) const;
  std::size_t capacity() const;
  void announce() noexcept;

  QueueFile file_;
  QueueHeader& header_;
  std::atomic<bool> stopped_{false};
};

}  // namespace ringfeed::detail::acltdt
