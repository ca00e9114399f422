#include "utf32.hpp"

#include <bit>

namespace ringfeed::tools {

std::optional<std::string> to_utf8(std::u32string_view text) {
  std::string result;
  for (const char32_t code : text) {
    if ((code >= 0xd800 && code <= 0xdfff) || code > 0x10ffff) return std::nullopt;
    unsigned followers = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
    const unsigned lead = followers == 0 ? 0 : 0xff80U >> followers;
    result += static_cast<char>(lead | code >> (6 * followers));
    while (followers-- > 0) result += static_cast<char>(0x80U | (code >> (6 * followers) & 0x3fU));
  }
  return result;
}

std::u32string to_utf32(std::string_view text) {
  std::u32string result;
  for (const char each : text) {
    const auto byte = static_cast<unsigned char>(each);
    const int ones = std::countl_one(byte);
    if (ones != 1) result += U'\0';
    result.back() = result.back() << 6U | (byte & 0x7fU >> ones);
  }
  return result;
}

}  // namespace ringfeed::tools
