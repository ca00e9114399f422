#include "stacker.hpp"

#include <cstring>

#include "bytes.hpp"

namespace ringfeed::python {
namespace {

using Kind = Structure::Kind;
using Column = std::vector<Structure>;  // The same place in each dataset.

bool is_container(Kind kind) {
  return kind == Kind::list || kind == Kind::tuple || kind == Kind::dict;
}

// Tags that leave the inside as it is to be stacked. Any other is of one opaque value.
bool is_clear(std::string_view tag) {
  return tag == torch_tag || tag == "numpy.scalar" || tag == "ordered_dict" ||
         tag.starts_with("namedtuple ");
}

bool is_leaf(const Structure& node) {
  if (node.kind() == Kind::tagged) return !is_clear(node.tag()) || node.tag() == "numpy.scalar";
  return node.kind() != Kind::tensor && !is_container(node.kind());
}

bool same_bytes(const Structure& left, const Structure& right) {
  return detail::as_text(left.encoded()) == detail::as_text(right.encoded());
}

bool same_spec(const Tensor& left, const Tensor& right) {
  return left.dtype() == right.dtype() && left.shape() == right.shape();
}

struct Comparison {
  bool alike(const Structure& left, const Structure& right) const {
    if (is_leaf(left) || is_leaf(right)) return is_leaf(left) && is_leaf(right);
    if (left.kind() != right.kind() || left.tag() != right.tag()) return false;
    if (left.kind() == Kind::tagged)
      return alike(Unpacker::inside_tag(left), Unpacker::inside_tag(right));
    if (left.kind() == Kind::tensor) return same_spec(first[left.tensor()], other[right.tensor()]);
    if (left.size() != right.size()) return false;
    const Column lefts = left.children();
    const Column rights = right.children();
    for (std::size_t nth = 0; nth < lefts.size(); ++nth) {
      const bool is_key = left.kind() == Kind::dict && nth % 2 == 0;
      if (!(is_key ? same_bytes(lefts[nth], rights[nth]) : alike(lefts[nth], rights[nth])))
        return false;
    }
    return true;
  }

  const Dataset& first;
  const Dataset& other;
};

class Stacker {
 public:
  Stacker(std::span<const Dataset> datasets, nb::handle restorer)
      : datasets_(datasets), unpacker_(restorer, true) {}

  nb::object all() {
    if (!datasets_[0].structure()) {
      return Unpacker::container(Kind::list, datasets_[0].size(), [&](std::size_t index) {
        return tensors([&](std::size_t row) -> const Tensor& { return datasets_[row][index]; },
                       false);
      });
    }
    Column column;
    for (const Dataset& dataset : datasets_) column.push_back(*dataset.structure());
    return values(column);
  }

 private:
  nb::object values(const Column& column) {
    const Structure& first = column[0];
    if (is_leaf(first)) return leaves(column);
    if (first.kind() == Kind::tensor || Unpacker::is_torch_tensor(first)) {
      return tensors(
          [&](std::size_t row) -> const Tensor& { return datasets_[row][column[row].tensor()]; },
          first.kind() == Kind::tagged);
    }
    if (first.kind() == Kind::tagged) {
      Column inner;
      for (const Structure& node : column) inner.push_back(Unpacker::inside_tag(node));
      return unpacker_.restore(first.tag(), values(inner));
    }
    std::vector<Column> columns(first.children().size());
    for (const Structure& node : column) {
      auto place = columns.begin();
      for (const Structure& child : node.children()) (place++)->push_back(child);
    }
    return Unpacker::container(first.kind(), columns.size(), [&](std::size_t nth) {
      return first.kind() == Kind::dict && nth % 2 == 0 ? one(columns[nth], 0)
                                                        : values(columns[nth]);
    });
  }

  template <class TensorIn>
  nb::object tensors(TensorIn tensor_in, bool as_torch) {
    const Tensor& first = tensor_in(0);
    if (dtype_bits(first.dtype()) < 8) {
      return Unpacker::container(Kind::list, datasets_.size(), [&](std::size_t row) {
        return unpacker_.make(tensor_in(row), as_torch);
      });
    }
    const Shape shape = with_rows(first.shape(), datasets_.size());

    const std::size_t row_bytes = first.bytes().size();
    const auto size = static_cast<std::int64_t>(row_bytes * datasets_.size());
    const nb::object memory = numpy_empty(DType::uint8, {&size, 1});
    std::byte* const data = numpy_data(memory);
    for (std::size_t row = 0; row < datasets_.size(); ++row) {
      detail::copy_bytes(data + row * row_bytes, tensor_in(row).bytes());
    }
    return unpacker_.make({first.dtype(), shape, {data, static_cast<std::size_t>(size)}}, memory,
                          as_torch);
  }

  nb::object leaves(const Column& column) {
    const auto all_are = [&](auto... kinds) {
      return std::ranges::all_of(
          column, [&](const Structure& node) { return ((node.kind() == kinds) || ...); });
    };
    if (all_are(Kind::boolean)) return numbers<bool>(column, &Structure::boolean);
    if (all_are(Kind::integer)) return numbers<std::int64_t>(column, &Structure::integer);
    if (all_are(Kind::integer, Kind::real)) {
      return numbers<double>(column, [](const Structure& node) {
        return node.kind() == Kind::real ? node.real() : static_cast<double>(node.integer());
      });
    }
    const nb::object list = Unpacker::container(Kind::list, column.size(),
                                                [&](std::size_t row) { return one(column, row); });
    const bool has_scalar = std::ranges::any_of(
        column, [](const Structure& node) { return node.tag() == "numpy.scalar"; });
    return has_scalar ? nb::module_::import_("numpy").attr("array")(list) : list;
  }

  template <class T, class Read>
  static nb::object numbers(const Column& column, Read read) {
    const std::int64_t size = std::ssize(column);
    nb::object array = numpy_empty(dtype_of<T>, {&size, 1});
    std::ranges::transform(column, reinterpret_cast<T*>(numpy_data(array)), read);
    return array;
  }

  nb::object one(const Column& column, std::size_t row) {
    return unpacker_.value(column[row], [&](std::size_t index, bool as_torch) {
      return unpacker_.make(datasets_[row][index], as_torch);
    });
  }

  std::span<const Dataset> datasets_;
  Unpacker unpacker_;
};

}  // namespace

bool can_stack(const Dataset& first, const Dataset& other) {
  const std::optional<Structure>& left = first.structure();
  const std::optional<Structure>& right = other.structure();
  if (left.has_value() != right.has_value()) return false;
  if ((!left || same_bytes(*left, *right)) && std::ranges::equal(first, other, same_spec))
    return true;
  return left && Comparison{first, other}.alike(*left, *right);
}

nb::object stack(std::span<const Dataset> datasets, nb::handle restorer) {
  return Stacker(datasets, restorer).all();
}

}  // namespace ringfeed::python
