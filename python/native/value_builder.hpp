#pragma once

#include <vector>

#include <ringfeed/codec.hpp>
#include <ringfeed/dataset.hpp>
#include <ringfeed/device_tensor.hpp>

#include "packer.hpp"

namespace ringfeed::python {

/// Turns tensors and structures back into Python values. What it does not know itself it gives to
/// `restorer`, whose methods are those of ringfeed._values.Restorer.
class ValueBuilder {
 public:
  ValueBuilder(nb::handle restorer, bool writable) : restorer_(restorer), writable_(writable) {}

  /// `tensors` has size() and [].
  template <class Tensors>
  nb::object unpack(const Tensors& tensors, const std::optional<Structure>& structure) {
    // A lone array needs no list of those made.
    if (structure && structure->kind() == Structure::Kind::tensor)
      return make(tensors[structure->tensor()], false);
    made_.assign(tensors.size(), {});
    const auto tensor_at = [&](std::size_t index, bool as_torch) {
      Made& made = made_[index];
      if (!made.value.is_valid() || made.as_torch != as_torch) {
        made = {make(tensors[index], as_torch), as_torch};
      }
      return made.value;
    };
    if (structure) return value(*structure, tensor_at);
    nb::list list;
    for (std::size_t index = 0; index < tensors.size(); ++index)
      list.append(tensor_at(index, false));
    return list;
  }

  /// `tensor_at(index, as_torch)` gives the tensors in it.
  template <class TensorAt>
  nb::object value(const Structure& node, TensorAt&& tensor_at) {
    const auto inner = [&](const Structure& child) { return value(child, tensor_at); };
    switch (node.kind()) {
      case Structure::Kind::tensor: return tensor_at(node.tensor(), false);
      case Structure::Kind::tagged:
        if (is_torch_tensor(node)) return tensor_at(node.tensor(), true);
        return restore(node.tag(), inner(inside_tag(node)));
      case Structure::Kind::list:
      case Structure::Kind::tuple:
      case Structure::Kind::dict: {
        const std::vector<Structure> children = node.children();
        return container(node.kind(), children.size(),
                         [&](std::size_t nth) { return inner(children[nth]); });
      }
      default: return plain(node);
    }
  }

  /// A list, a tuple or a dict of `count` values, or keys and values in turn, from `child(nth)`.
  template <class Child>
  static nb::object container(Structure::Kind kind, std::size_t count, Child child) {
    if (kind == Structure::Kind::dict) {
      nb::dict dict;
      for (std::size_t nth = 0; nth < count; nth += 2) {
        const nb::object key = child(nth);
        require_hashable(key);
        dict[key] = child(nth + 1);
      }
      return dict;
    }
    // Filled through a list that is always whole, as making a value can run Python code.
    nb::list list;
    for (std::size_t nth = 0; nth < count; ++nth) list.append(child(nth));
    return kind == Structure::Kind::list ? nb::object(std::move(list))
                                         : checked(PyList_AsTuple(list.ptr()));
  }

  /// A tensor that `owner` keeps alive.
  nb::object make(const TensorView& tensor, nb::handle owner, bool as_torch) const;
  nb::object make(const Tensor& tensor, bool as_torch) const;
  nb::object make(const DeviceTensor& tensor, bool as_torch) const;
  nb::object make(const HeldTensor& tensor, bool as_torch) const {
    return make(tensor.view, tensor.owner, as_torch);
  }

  nb::object restore(std::string_view tag, nb::handle inner) const;

  static bool is_torch_tensor(const Structure& node) {
    return node.tag() == torch_tag && inside_tag(node).kind() == Structure::Kind::tensor;
  }
  static Structure inside_tag(const Structure& node);

 private:
  struct Made {
    nb::object value;
    bool as_torch = false;
  };

  static void require_hashable(nb::handle key);
  static nb::object plain(const Structure& node);

  nb::handle restorer_;
  bool writable_;
  std::vector<Made> made_;
};

}  // namespace ringfeed::python
