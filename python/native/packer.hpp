#pragma once

#include <vector>

#include <ringfeed/codec.hpp>

#include "arrays.hpp"

namespace ringfeed::python {

/// The tag on a tensor that was sent from torch.
inline constexpr std::string_view torch_tag = "torch";

/// Turns a Python value into a structure and the tensors in it. It knows None, bool, int, float,
/// str, bytes, list, tuple, dict and dense arrays. For all else `reducer.reduce(value)` gives a
/// tag, which may be empty, and a simpler value; and `reducer.reduce_deep(value)` does for one
/// nested too deep.
class Packer {
 public:
  /// Packs `value` in place of what was there.
  void pack(nb::handle value, nb::handle reducer);
  /// The same, as the first of a tuple of two. The caller writes the second to structure().
  void pack_in_pair(nb::handle value, nb::handle reducer);
  void clear() noexcept;

  StructureBuilder& structure() { return structure_; }
  std::span<const TensorView> tensors() const { return tensors_; }
  std::size_t tensor_bytes() const { return tensor_bytes_; }
  DatasetView view(std::string_view name) const;

  nb::handle owner(std::size_t tensor) const { return owners_[tensor]; }
  /// For a tensor whose memory the caller keeps alive.
  void disown(std::size_t tensor) { owners_[tensor].reset(); }

 private:
  struct TooDeep {};

  /// A torch tensor that comes twice, like `labels` that are `input_ids`, is sent once.
  struct Seen {
    nb::object source;  // Held, so that its address is not used again.
    std::size_t tensor;
  };

  void pack_from(nb::handle value, nb::handle reducer, bool in_pair);
  void put(nb::handle value, std::size_t depth);
  bool put_plain(nb::handle value);
  bool put_container(nb::handle value, std::size_t depth);
  bool put_array(nb::handle value);
  void put_tensor(std::size_t index, bool from_torch);
  void put_reduced(const nb::object& reduced, std::size_t depth);

  nb::handle reducer_;
  StructureBuilder structure_;
  std::vector<TensorView> tensors_;
  std::vector<nb::object> owners_;
  std::vector<Seen> seen_;
  std::size_t tensor_bytes_ = 0;
  bool plain_list_ = false;
};

}  // namespace ringfeed::python
