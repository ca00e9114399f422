// The payload of an array of strings: an (offset, length) pair for each, then their bytes.
#pragma once

#include <optional>
#include <string>

#include <ringfeed/shape.hpp>

#include "bytes.hpp"

namespace ringfeed::detail {

/// What is wrong with `payload` as strings of `shape`, if anything. The shape is a valid one.
std::optional<std::string> strings_fault(const Shape& shape, Bytes payload);

}  // namespace ringfeed::detail
