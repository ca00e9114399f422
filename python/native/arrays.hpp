// Tensors to and from NumPy arrays and torch tensors, with no copy.
#pragma once

#include <optional>
#include <span>

#include <ringfeed/tensor_view.hpp>

#include "python.hpp"

namespace ringfeed::python {

/// A tensor in Python's memory, and what keeps it there.
struct HeldTensor {
  TensorView view;
  nb::object owner;
  bool is_torch = false;  // It is to arrive as a torch tensor.
};

/// These give nothing unless the object is exactly of that type, dense, and needs no more said.
std::optional<HeldTensor> hold_numpy(nb::handle object);
std::optional<HeldTensor> hold_torch(nb::handle object);
/// From a _native.RawTensor, which is how Python code gives any other.
std::optional<HeldTensor> hold_raw(nb::handle object);

bool numpy_has(DType dtype);
/// `dtype` is one that numpy_has().
nb::object numpy_view(DType dtype, std::span<const std::int64_t> dims, const void* data,
                      nb::handle owner, bool writable);
nb::object numpy_empty(DType dtype, std::span<const std::int64_t> dims);
std::byte* numpy_data(nb::handle array);
/// If this is the only view of an array that numpy_view() gave, that array's owner. Otherwise null.
nb::handle sole_views_owner(nb::handle view);
/// For such a view, in a way that NumPy will not undo.
void make_read_only(nb::handle view);

/// Of a tensor that hold_torch() took: whether its strides are those of a new one of its shape, on
/// axes of one element too; and the tensor that it is a view of, or null.
bool has_usual_strides(nb::handle tensor, const Shape& shape);
const void* viewed_tensor(nb::handle tensor);

/// Nothing until Python code has called use_torch(), or if torch has no such NumPy dtype.
std::optional<nb::object> torch_view(DType dtype, nb::handle array);

/// With a new first axis.
Shape with_rows(const Shape& shape, std::size_t rows);
nb::object to_tuple(std::span<const std::int64_t> dims);

}  // namespace ringfeed::python
