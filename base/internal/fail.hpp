// Formatted errors. Only fail.cpp instantiates fmt's machinery, which keeps builds quick.
#pragma once

#include <string>

#include <fmt/core.h>
#include <ringfeed/error.hpp>

namespace ringfeed::detail {

std::string vformat(fmt::string_view pattern, fmt::format_args arguments);

/// New releases of fmt deprecate the conversion, and old ones have nothing else.
template <class Pattern>
fmt::string_view text_of(const Pattern& pattern) {
  if constexpr (requires { pattern.get(); }) {
    return pattern.get();
  } else {
    return pattern;
  }
}

/// An object, so that an argument from namespace std cannot bring std::format into the call.
inline constexpr struct Formatter {
  template <class... Arguments>
  std::string operator()(fmt::format_string<Arguments...> pattern, Arguments&&... arguments) const {
    return detail::vformat(text_of(pattern), fmt::make_format_args(arguments...));
  }
} format;

/// Throws the class of Error that goes with `code`.
[[noreturn]] void throw_error(Errc code, const std::string& message);

/// Takes its arguments by value, so that a hot caller need not keep them in memory.
template <class... Arguments>
[[noreturn, gnu::cold, gnu::noinline]] void fail(
    Errc code, fmt::format_string<Arguments...> pattern,
    Arguments... arguments) {  // NOLINT(performance-unnecessary-value-param)
  throw_error(code, detail::vformat(text_of(pattern), fmt::make_format_args(arguments...)));
}

/// Reports that `action` failed with `error`, an errno value, and adds the remedy if one is known.
[[noreturn]] void fail_system(int error, const std::string& action);

}  // namespace ringfeed::detail
