// What a Receiver gives: tensors by index or by key, which may be kept for as long as wanted.
//
//     const Tensor kept = batch["image"];
//     use(kept.as<float>());
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include <ringfeed/detail/storage.hpp>
#include <ringfeed/structure.hpp>
#include <ringfeed/tensor_view.hpp>

namespace ringfeed {

/// A received tensor. Copies share its memory, which is theirs to read, change and keep for as long
/// as any of them lives, on any thread, and after the channel has gone. After a fork, parent
/// and child each have their own.
class Tensor : public MutableTensorView {
 public:
  Tensor(detail::Checked tag, DType dtype, const Shape& shape, std::span<std::byte> bytes,
         detail::StorageRef owner)
      : MutableTensorView(tag, dtype, shape, bytes), owner_(std::move(owner)) {}

 private:
  friend class detail::Refiller;
  friend class detail::Reshaper;

  detail::StorageRef owner_;
};

namespace detail {

class Unpacker;
template <class T>
class DestinationOf;

[[noreturn]] void refuse_index(std::size_t index, std::size_t tensors);

/// These throw unless there is such a tensor.
inline std::size_t checked_index(std::size_t index, std::size_t tensors) {
  if (index >= tensors) refuse_index(index, tensors);
  return index;
}
std::size_t index_of_key(const std::optional<Structure>& structure, std::string_view key);

/// All of a received dataset but its tensors.
class DatasetBase {
 public:
  std::string_view name() const noexcept { return name_; }
  /// Absent for a plain list of tensors.
  const std::optional<Structure>& structure() const noexcept { return structure_; }

  std::uint32_t lane() const noexcept { return lane_; }
  /// The number of datasets that went before this one in its lane.
  std::uint64_t sequence() const noexcept { return sequence_; }

 protected:
  friend class Unpacker;
  friend class Refiller;
  friend class Reshaper;

  std::string_view name_;
  std::optional<Structure> structure_;
  StorageRef text_;  // Holds the name and the structure.
  std::uint32_t lane_ = 0;
  std::uint64_t sequence_ = 0;
  std::uint64_t stencil_ = 0;  // The edition of the one that it fits, if that is known.
  std::size_t room_ = 0;       // In the buffer that all its tensors share, if they do.
};

template <class T>
class BasicDataset : public DatasetBase {
 public:
  std::size_t size() const noexcept { return tensors_.size(); }
  bool empty() const noexcept { return tensors_.empty(); }
  auto begin() const noexcept { return tensors_.begin(); }
  auto end() const noexcept { return tensors_.end(); }

  const T& operator[](std::size_t index) const { return tensors_[checked_index(index, size())]; }
  /// The tensor under `key`, if a dict was sent.
  const T& operator[](std::string_view key) const {
    return tensors_[index_of_key(structure_, key)];
  }

  /// Lets go of the tensors.
  void clear() noexcept {
    tensors_.clear();
    name_ = {};
    structure_.reset();
    text_ = {};
    stencil_ = room_ = 0;
  }

 private:
  friend class DestinationOf<T>;
  friend class Refiller;
  friend class Reshaper;

  std::vector<T> tensors_;
};

}  // namespace detail

/// What a Receiver gives: tensors on the host, with their name and structure.
using Dataset = detail::BasicDataset<Tensor>;
/// The same, but read-only, and good only until the next call of its Receiver, or a fork. Small
/// tensors then need not be copied out of the ring.
using BorrowedDataset = detail::BasicDataset<TensorView>;

}  // namespace ringfeed
