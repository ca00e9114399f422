// torch's default_collate for the common samples, in a worker whose batch goes straight to its
// lane. It makes no torch tensor, which for a small batch would cost more than the copying.
#include <cstring>

#include "arrays.hpp"
#include "copy.hpp"
#include "read_only.hpp"

namespace ringfeed::python {
namespace {

using Samples = std::vector<nb::object>;  // The same place in each sample.

class Collator {
 public:
  Collator(nb::handle allocate, nb::handle fallback) : allocate_(allocate), fallback_(fallback) {}

  /// torch passes the columns of sequences as tuples, and that shows in a column of strings.
  nb::object collate(const Samples& column, bool as_tuple) const {
    const nb::handle type = column[0].type();
    if (std::ranges::all_of(column, [&](nb::handle each) { return each.type().is(type); })) {
      if (nb::object result = collate_alike(column); result.is_valid()) return result;
    }
    nb::list list;
    for (const nb::object& each : column) list.append(each);
    return as_tuple ? fallback_(nb::tuple(list)) : fallback_(list);
  }

 private:
  // These give null for whatever is odd or wrong, as torch has the last word on that.
  nb::object collate_alike(const Samples& column) const {
    PyObject* const first = column[0].ptr();
    if (PyTuple_CheckExact(first) || is_plain_list(first)) return sequences(column);
    if (is_plain_dict(first)) return dicts(column);
    if (PyFloat_CheckExact(first)) return numbers<double>(column);
    if (PyLong_CheckExact(first)) return numbers<std::int64_t>(column);
    return arrays(column);
  }

  nb::object sequences(const Samples& column) const {
    const Py_ssize_t size = Py_SIZE(column[0].ptr());
    nb::list result;
    Samples inner(column.size());
    for (Py_ssize_t nth = 0; nth < size; ++nth) {
      for (std::size_t row = 0; row < column.size(); ++row) {
        if (Py_SIZE(column[row].ptr()) != size) return {};
        inner[row] = nb::borrow(PySequence_Fast_GET_ITEM(column[row].ptr(), nth));
      }
      result.append(collate(inner, true));
    }
    return size != 0 ? result : nb::object();
  }

  nb::object dicts(const Samples& column) const {
    nb::dict result;
    Samples inner(column.size());
    for (const nb::handle key : nb::borrow<nb::dict>(column[0]).keys()) {
      for (std::size_t row = 0; row < column.size(); ++row) {
        inner[row] = nb::borrow(PyDict_GetItem(column[row].ptr(), key.ptr()));
        if (!inner[row].is_valid()) return {};
      }
      result[key] = collate(inner, false);
    }
    return result;
  }

  template <class T>
  nb::object numbers(const Samples& column) const {
    return stack({dtype_of<T>, {}}, column, [](nb::handle sample, detail::MutableBytes place) {
      T number{};
      if (!nb::try_cast(sample, number, false)) return false;
      std::memcpy(place.data(), &number, sizeof number);
      return true;
    });
  }

  nb::object arrays(const Samples& column) const {
    const auto hold = [](nb::handle sample) {
      std::optional<HeldTensor> held = hold_torch(sample);
      return held ? std::move(held) : hold_numpy(sample);
    };
    const std::optional<HeldTensor> first = hold(column[0]);
    if (!first) return {};
    const TensorSpec spec{first->view.dtype(), first->view.shape()};
    return stack(spec, column, [&](nb::handle sample, detail::MutableBytes place) {
      const std::optional<HeldTensor> held = hold(sample);
      if (!held || held->view.dtype() != spec.dtype || held->view.shape() != spec.shape)
        return false;
      detail::copy_across(place.data(), held->view.bytes());
      return true;
    });
  }

  template <class Fill>
  nb::object stack(const TensorSpec& row, const Samples& column, Fill fill) const {
    const std::size_t row_bytes = size_bytes(row);
    const auto size = static_cast<std::int64_t>(row_bytes * column.size());
    nb::object memory = allocate_(size);
    if (memory.is_none()) memory = numpy_empty(DType::uint8, {&size, 1});
    std::byte* const data = numpy_data(memory);
    for (std::size_t nth = 0; nth < column.size(); ++nth) {
      if (!fill(column[nth], {data + nth * row_bytes, row_bytes})) return {};
    }
    const TensorView view(row.dtype, with_rows(row.shape, column.size()),
                          {data, static_cast<std::size_t>(size)});
    return nb::cast(HeldTensor{view, std::move(memory), true});
  }

  nb::handle allocate_;
  nb::handle fallback_;
};

nb::object collate_for_sending(const nb::list& samples, nb::handle allocate, nb::handle fallback) {
  Samples column;
  column.reserve(samples.size());
  for (const nb::handle sample : samples) column.push_back(nb::borrow(sample));
  return column.empty() ? fallback(samples) : Collator(allocate, fallback).collate(column, false);
}

}  // namespace

void bind_collate(nb::module_& module) {
  module.def("collate_for_sending", &collate_for_sending, "samples"_a, "allocate"_a, "fallback"_a);
}

}  // namespace ringfeed::python
