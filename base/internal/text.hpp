#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace ringfeed::detail {

/// `text` with control characters and bytes that are not UTF-8 written as \xNN, safe to print.
std::string printable(std::string_view text);

/// printable() of the start of `text`, in quotes.
std::string quote(std::string_view text);

/// printable(), in quotes and with backslashes as JSON and Prometheus want them.
std::string escaped(std::string_view text);

bool is_utf8(std::string_view text);

/// The first `limit` bytes of `text` at most, not cut inside a character.
std::string_view truncate_utf8(std::string_view text, std::size_t limit);

/// "512 B", "1.5 MiB".
std::string format_size(std::size_t bytes);

}  // namespace ringfeed::detail
