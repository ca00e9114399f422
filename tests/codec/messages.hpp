#pragma once

#include <ringfeed/codec.hpp>

#include "support/testing.hpp"

namespace test {

inline Buffer from_hex(std::string_view hex) {
  Buffer bytes;
  for (; !hex.empty(); hex.remove_prefix(2)) {
    bytes.push_back(static_cast<std::byte>(std::stoi(std::string(hex.substr(0, 2)), nullptr, 16)));
  }
  return bytes;
}

/// `message` with `value` written at `offset`.
template <class T>
Buffer patched(Buffer message, std::size_t offset, T value) {
  std::memcpy(&message.at(offset), &value, sizeof value);
  return message;
}

inline bool same_tensors(std::span<const TensorView> left, std::span<const TensorView> right) {
  return std::equal(left.begin(), left.end(), right.begin(), right.end(),
                    [](const TensorView& one, const TensorView& other) {
                      return one.dtype() == other.dtype() && one.shape() == other.shape() &&
                             same(one.bytes(), other.bytes());
                    });
}

}  // namespace test
