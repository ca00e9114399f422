#pragma once

#include <memory>
#include <optional>
#include <vector>

#include <ringfeed/detail/storage.hpp>
#include <ringfeed/tensor_view.hpp>

namespace ringfeed::detail {

class LaneWriter;

/// A block that is filled before anyone knows whether, or with what, it will be sent. It may be
/// dropped on any thread. However long it is kept, it shows no other dataset and reaches none.
struct Draft {
  StorageRef window;
  std::size_t size;
  bool sealed = false;  // Those who still have it can no longer write to it.

  std::byte* data() const noexcept { return window.bytes(); }
};

/// A writer's drafts. To send without a copy: claim() each tensor, let go of its draft, spend(),
/// send, and settle().
class Drafts {
 public:
  explicit Drafts(LaneWriter& lane) : lane_(lane) {}

  /// Null if there is no room just now. It never waits.
  std::shared_ptr<Draft> make(std::size_t size);
  /// Says that `draft` will not be sent, so that it takes no room from those that will.
  void forfeit(const Draft& draft) noexcept;

  /// If `tensor` lies in a draft, keeps that until settle(), and returns true.
  bool claim(const TensorView& tensor);
  /// Marks as spent the claimed drafts that no one can write to any more. Returns the bytes of
  /// `tensors` that so need no copy.
  std::size_t spend(std::span<const TensorView> tensors);
  /// The block of the spent draft that starts at `data`, if any.
  std::optional<std::uint32_t> block_at(const std::byte* data) const noexcept;
  /// Forfeits the claimed drafts that were not sent, and lets go of them all.
  void settle() noexcept;

 private:
  struct Claim {
    std::shared_ptr<Draft> draft;
    std::optional<std::uint32_t> spent_block;
  };

  LaneWriter& lane_;
  std::vector<std::weak_ptr<Draft>> unclaimed_;
  std::vector<Claim> claims_;
};

}  // namespace ringfeed::detail
