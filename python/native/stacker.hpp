#pragma once

#include <span>

#include "value_builder.hpp"

namespace ringfeed::python {

/// Whether two datasets have the same containers and keys, in any order, and tensors of the same
/// dtype and shape. It needs no GIL.
bool can_stack(const Dataset& first, const Dataset& other);

/// One value in the structure that `datasets` share. Tensors and numbers become arrays with one
/// more axis, and any other value a list. If it throws, `culprit` is the dataset that it was at.
nb::object stack(std::span<const Dataset> datasets, nb::handle restorer, std::size_t& culprit);

}  // namespace ringfeed::python
