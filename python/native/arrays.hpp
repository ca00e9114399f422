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
/// Makes a view of an array that numpy_view() gave read-only, and returns that array's owner; but
/// if there are other views of it, does nothing and returns null.
nb::handle seal(nb::handle view);

/// Nothing until Python code has called use_torch(), or if torch has no such NumPy dtype.
std::optional<nb::object> torch_view(DType dtype, nb::handle array);

/// With a new first axis.
Shape with_rows(const Shape& shape, std::size_t rows);
nb::object to_tuple(std::span<const std::int64_t> dims);

}  // namespace ringfeed::python
