#pragma once

#include <memory>
#include <vector>

#include "lane_writer.hpp"
#include "packer.hpp"

namespace ringfeed::python {

/// A block of the lane that Python is filling. Its arrays share it, under the GIL.
struct LaneMemory {
  detail::Draft draft;
  std::size_t size;
  bool sealed = false;  // Arrays of it may still be there, but cannot be written.
};

/// The base of those arrays.
struct LaneMemoryOwner {
  std::shared_ptr<LaneMemory> memory;
};

/// The drafts that Python has been given, and which of them a dataset may take with it.
class Drafts {
 public:
  explicit Drafts(detail::LaneWriter& writer) : writer_(writer) {}

  /// An array of `size` bytes.
  nb::object lend(detail::Draft draft, std::size_t size);

  /// Takes over from `packer` the keeping of the tensors that lie in drafts.
  void claim(Packer& packer);
  /// Of those claimed, the ones that Python can no longer write.
  std::span<const detail::Draft* const> spent();
  /// The bytes of the packer's tensors that those save copying.
  std::size_t spent_bytes(const Packer& packer) const;
  /// Lets go of those claimed. None is a draft any more, whether it was sent or not.
  void settle() noexcept;

 private:
  detail::LaneWriter& writer_;
  std::vector<std::weak_ptr<LaneMemory>> lent_;
  std::vector<std::shared_ptr<LaneMemory>> claimed_;
  std::vector<const detail::Draft*> spent_;
};

}  // namespace ringfeed::python
