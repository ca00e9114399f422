// The timeline that RINGFEED_TRACE asks for.
#pragma once

#include "deadline.hpp"

namespace ringfeed::detail::trace {

/// Set once, before main(). A file that cannot be written leaves it false, and says why on stderr.
extern const bool enabled;

/// Adds a span of this thread that ends now. `name` is a literal that JSON need not escape.
void record(const char* name, Nanoseconds start) noexcept;

/// The start of a span. When tracing is off, this and end() cost one branch each.
inline Nanoseconds begin() noexcept { return enabled ? now() : Nanoseconds::zero(); }

inline void end(const char* name, Nanoseconds start) noexcept {
  if (enabled) [[unlikely]] {
    record(name, start);
  }
}

}  // namespace ringfeed::detail::trace
