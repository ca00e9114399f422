// NumPy's text is UTF-32, and a tensor's is UTF-8.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace ringfeed::tools {

/// Nothing if `text` has a surrogate or a value beyond Unicode.
std::optional<std::string> to_utf8(std::u32string_view text);
/// `text` is valid.
std::u32string to_utf32(std::string_view text);

}  // namespace ringfeed::tools
