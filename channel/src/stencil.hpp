#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "copy.hpp"
#include "item_writer.hpp"

namespace ringfeed::detail {

/// A message of small tensors, with their payloads cut out. Most streams repeat their shapes, and
/// then the sender copies its headers from here, and the receiver compares them and need not parse.
class Stencil {
 public:
  /// Call for each dataset that did not fit. Whether it is likely enough to repeat to cut() for it.
  bool is_worth_cutting(std::size_t message_bytes) noexcept {
    if (std::exchange(last_misfit_, message_bytes) != message_bytes || ++misfits_ < patience_)
      return false;
    // The size may repeat while a name or a label does not, and then each cut is wasted.
    patience_ = std::min(2 * patience_, most_patience);
    misfits_ = 0;
    return true;
  }

  /// Leaves it blank unless each tensor has some numbers, all are in the message, and they are few
  /// or small enough for their headers to matter.
  void cut(std::span<const OutgoingItem> items);

  std::size_t message_bytes() const noexcept { return message_bytes_; }
  std::size_t payload_bytes() const noexcept { return message_bytes_ - fixed_.size(); }

  /// Whether such a dataset has just these headers. `tensor_of` gives the view of each element.
  template <class Range, class TensorOf>
  bool fits(std::string_view name, Bytes structure, const Range& all, TensorOf tensor_of) const {
    if (all.size() != holes_.size() || holes_.empty() || !is_same_text(as_bytes(name), name_) ||
        !is_same_text(structure, structure_)) {
      return false;
    }
    const Hole* hole = holes_.data();
    for (const auto& each : all) {
      const auto& tensor = tensor_of(each);
      const Shape& shape = tensor.shape();
      if (tensor.dtype() != hole->dtype || shape.size() != hole->rank) return false;
      for (std::size_t axis = 0; axis < hole->rank; ++axis) {
        if (shape[axis] != dims_[hole->first_dim + axis]) return false;
      }
      ++hole;
    }
    return true;
  }

  /// Writes the message of tensors that fit.
  template <class Range, class TensorOf>
  void write(std::byte* message, const Range& all, TensorOf tensor_of) const noexcept {
    const std::byte* fixed = fixed_.data();
    auto each = all.begin();
    for (const Hole& hole : holes_) {
      // A lap ago the same headers were likely here. Left alone, they stay in the receiver's cache.
      if (!are_same(message, fixed, hole.fixed_before)) {
        std::memcpy(message, fixed, hole.fixed_before);
      }
      copy_small_across(message + hole.fixed_before, tensor_of(*each++).bytes());
      fixed += hole.fixed_before;
      message += hole.fixed_before + hole.bytes;
    }
  }

  /// Calls `take` with each payload of `message`, or stops and returns false at a header that
  /// differs. Nothing is taken from the headers, so they need no snapshot.
  template <class Take>
  bool read(Bytes message, Take take) const noexcept {
    if (message.size() != message_bytes_) return false;
    const std::byte* fixed = fixed_.data();
    const std::byte* place = message.data();
    for (const Hole& hole : holes_) {
      if (!are_same(place, fixed, hole.fixed_before)) return false;
      take(Bytes(place + hole.fixed_before, hole.bytes));
      fixed += hole.fixed_before;
      place += hole.fixed_before + hole.bytes;
    }
    return true;
  }

 private:
  static constexpr unsigned most_patience = 32;

  struct Hole {
    std::size_t fixed_before;  // Since the last hole: a header at least.
    std::size_t bytes;
    DType dtype;
    std::size_t rank;
    std::size_t first_dim;
  };

  static bool is_same_text(Bytes left, Bytes right) noexcept {
    return left.size() == right.size() &&
           (left.empty() || std::memcmp(left.data(), right.data(), left.size()) == 0);
  }

  /// For a line or more. Calling memcmp would take twice as long.
  [[gnu::always_inline]] static bool are_same(const std::byte* left, const std::byte* right,
                                              std::size_t size) noexcept {
    using Words [[gnu::vector_size(16)]] = std::uint64_t;
    const auto words_at = [&](std::size_t offset) {
      Words ours;
      Words theirs;
      std::memcpy(&ours, left + offset, sizeof ours);
      std::memcpy(&theirs, right + offset, sizeof theirs);
      return ours ^ theirs;
    };
    const auto line_at = [&](std::size_t at) {
      return words_at(at) | words_at(at + 16) | words_at(at + 32) | words_at(at + 48);
    };
    auto differences = line_at(size - cache_line);
    for (std::size_t offset = 0; offset < size - cache_line; offset += cache_line)
      differences |= line_at(offset);
    return (differences[0] | differences[1]) == 0;
  }

  std::vector<Hole> holes_;
  std::vector<std::int64_t> dims_;
  std::vector<std::byte> fixed_;
  Bytes name_;  // These two lie in `fixed_`.
  Bytes structure_;
  std::size_t message_bytes_ = 0;
  std::size_t last_misfit_ = 0;
  unsigned misfits_ = 0;
  unsigned patience_ = 1;
};

}  // namespace ringfeed::detail
