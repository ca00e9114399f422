#pragma once

#include <span>

#include "unpacker.hpp"

namespace ringfeed::python {

/// Whether two datasets have the same containers and keys, and tensors of the same dtype and shape.
bool can_stack(const Dataset& first, const Dataset& other);

/// One value in the structure that `datasets` share. Tensors and numbers become arrays with one
/// more axis, and any other value a list.
nb::object stack(std::span<const Dataset> datasets, nb::handle restorer);

}  // namespace ringfeed::python
