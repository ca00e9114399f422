#pragma once

#include <cstdint>

#include <ringfeed/detail/storage.hpp>

namespace ringfeed::detail {

/// A block that a sender fills before it knows whether, or with what, it will be committed. It may
/// be dropped on any thread. However long it is kept, it shows no other dataset and reaches none.
struct Draft {
  std::uint32_t index;
  StorageRef window;

  std::byte* data() const noexcept { return window.bytes(); }
};

}  // namespace ringfeed::detail
