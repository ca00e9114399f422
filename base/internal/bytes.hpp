#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstring>
#include <span>
#include <string_view>

namespace ringfeed::detail {

static_assert(std::endian::native == std::endian::little && sizeof(std::size_t) == 8,
              "ringfeed needs a 64-bit little-endian machine");

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;
inline constexpr std::size_t gib = 1024 * mib;

/// `alignment` is a power of two.
constexpr std::size_t align_up(std::size_t size, std::size_t alignment) {
  return (size + alignment - 1) & ~(alignment - 1);
}

/// Rounds up by at most an eighth, so that memory can be reused for sizes that wobble.
constexpr std::size_t size_class(std::size_t size) {
  return align_up(size, std::max<std::size_t>(std::bit_floor(size) / 8, 1));
}

/// Copies a value out of memory that another process may be changing. The barrier keeps the
/// compiler from reading the source again in place of the copy that has been checked.
template <class T>
T snapshot(const std::byte* source) noexcept {
  T value;
  std::memcpy(&value, source, sizeof value);
  asm volatile("" : "+m"(value));
  return value;
}

/// Unlike memcpy, this takes an empty span with a null pointer.
inline void copy_bytes(std::byte* destination, Bytes source) noexcept {
  if (!source.empty()) std::memcpy(destination, source.data(), source.size());
}

inline Bytes as_bytes(std::string_view text) noexcept { return std::as_bytes(std::span(text)); }

inline std::string_view as_text(Bytes bytes) noexcept {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace ringfeed::detail
