#pragma once

#include <cstddef>

#include "descriptor.hpp"

namespace ringfeed::detail {

/// One party's locks on bytes of a segment, which the kernel drops when its process dies.
///
/// They belong to an open file description of the party's own. That is never mapped, and is closed
/// in a forked child, as either would keep the locks alive after the party's death.
class Presence {
 public:
  explicit Presence(const Descriptor& segment);
  Presence(const Presence&) = delete;
  Presence& operator=(const Presence&) = delete;
  ~Presence();

  bool try_hold(std::size_t byte);
  void release(std::size_t first_byte, std::size_t bytes = 1) noexcept;

  /// Whether another party holds any of these bytes. When the kernel cannot say, one does.
  bool held_by_another(std::size_t first_byte, std::size_t bytes = 1) const noexcept;

 private:
  static void close_all_in_child() noexcept;

  Descriptor file_;
  Presence* next_ = nullptr;  // In the list of all in this process.
};

}  // namespace ringfeed::detail
