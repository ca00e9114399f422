#pragma once

#include <cstdint>

namespace ringfeed::detail {

/// How many entries ahead each side asks for cache lines. Slots are asked for twice as far ahead.
inline constexpr std::uint32_t prefetch_distance = 16;

inline void prefetch_to_read(const void* address) noexcept { __builtin_prefetch(address, 0); }

inline void prefetch_to_write(const void* address) noexcept {
#if defined(__x86_64__)
  // The builtin asks only to read, unless built for a recent CPU. Old ones take this as a no-op.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace ringfeed::detail
