// The rule of ownership: a block is reused or freed only when no one can see its pages.
//
// The application sees a block through a Window. While it can be waited for, the block is simply
// held. A forked child cannot be waited for, nor can an array that outlasts its sender. So the
// window first becomes private memory, with the same bytes at the same address, and from then on
// the kernel knows who sees it.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include <ringfeed/detail/storage.hpp>

#include "segment.hpp"

namespace ringfeed::detail {

/// A mapped block in the application's hands. Every window becomes private at a fork.
class Window final : public Storage {
 public:
  /// `lease`, if any, is kept until the window is dropped or becomes private. The window's
  /// address is `offset` bytes into the mapping.
  static StorageRef open(std::shared_ptr<Segment> segment, std::shared_ptr<Mapping> mapping,
                         StorageRef lease, std::size_t offset = 0);

  /// For a DMA, which must not read through a window: at a fork that gets other pages, and gives
  /// its block back. Nothing unless `bytes` are in a receiver's window that shows the block itself.
  static std::optional<HeldBytes> hold_behind(Bytes bytes);

  static void make_private(const StorageRef& window) noexcept;
  /// Those of one segment, or of all.
  static void make_all_private(const Segment* only) noexcept;
  /// Those whose lease passes this test.
  static void make_leases_private(const std::function<bool(const StorageRef&)>& chosen) noexcept;

 private:
  Window() = default;
  void recycle() noexcept override;
  template <class Chosen>
  static void make_private_if(Chosen chosen) noexcept;

  // Under lock_process_tables().
  std::shared_ptr<Segment> segment_;  // Null once it is private.
  std::shared_ptr<Mapping> mapping_;
  StorageRef lease_;
  Window* next_ = nullptr;
  Window* previous_ = nullptr;
};

}  // namespace ringfeed::detail
