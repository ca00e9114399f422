// A table's keys and tensors, as Python has them.
#pragma once

#include <ringfeed/table.hpp>

#include "arrays.hpp"

namespace ringfeed::python {

Table::Key key_from(nb::handle key);

HeldTensor heap_copy(const TensorView& tensor);
/// Never the table's own pages, as torch would write to them whatever NumPy's flag says.
HeldTensor private_copy(const Table& table, const TensorView& tensor);
/// Whether such a copy still has the bytes that it was made from.
bool is_unchanged(const HeldTensor& copy, const std::byte* original);

}  // namespace ringfeed::python
