// Values for tables, whose bytes follow from a seed.
#pragma once

#include <ringfeed/table.hpp>

#include "support/testing.hpp"

namespace test {

inline Table::Put put_pattern(Table& table, const Table::Key& key, std::size_t size,
                              std::uint64_t seed) {
  const Buffer bytes = pattern(size, seed);
  const TensorView tensor(DType::uint8, {std::ssize(bytes)}, bytes);
  return table.put(key, {.tensors = {&tensor, 1}});
}

inline bool has_pattern(const Table& table, const Table::Key& key, std::size_t size,
                        std::uint64_t seed) {
  const auto found = table.find(key);
  return found && found->tensors.size() == 1 && is_pattern(found->tensors[0].bytes(), size, seed);
}

}  // namespace test
