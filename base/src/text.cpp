#include "text.hpp"

#include <array>
#include <iomanip>
#include <sstream>

#include <boost/locale/utf.hpp>

#include "fail.hpp"

namespace ringfeed::detail {
namespace {

struct Character {
  char32_t code = 0;
  std::size_t length = 0;  // Zero if the bytes are not UTF-8.
};

bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xc0U) == 0x80; }

Character first_character(std::string_view text) {
  namespace utf = boost::locale::utf;
  const char* end = text.data();
  const utf::code_point code = utf::utf_traits<char>::decode(end, text.data() + text.size());
  if (code == utf::illegal || code == utf::incomplete) return {};
  return {code, static_cast<std::size_t>(end - text.data())};
}

bool is_control(char32_t code) { return code < 0x20 || (code >= 0x7f && code < 0xa0); }

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const Character character = first_character(text);
    if (character.length == 0 || is_control(character.code)) {
      result += format("\\x{:02x}", static_cast<unsigned char>(text.front()));
      text.remove_prefix(1);
    } else {
      result += text.substr(0, character.length);
      text.remove_prefix(character.length);
    }
  }
  return result;
}

std::string quote(std::string_view text) {
  const std::string_view start = truncate_utf8(text, 256);
  return format("\"{}{}\"", printable(start), start.size() < text.size() ? "..." : "");
}

std::string escaped(std::string_view text) {
  return (std::ostringstream() << std::quoted(printable(text))).str();
}

bool is_utf8(std::string_view text) {
  unsigned char all_bits = 0;
  for (const char byte : text) all_bits |= static_cast<unsigned char>(byte);
  if (all_bits < 0x80) return true;
  while (!text.empty()) {
    const std::size_t length = first_character(text).length;
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string_view truncate_utf8(std::string_view text, std::size_t limit) {
  if (text.size() <= limit) return text;
  for (int steps = 0; steps < 3 && limit > 0 && is_continuation(text[limit]); ++steps) --limit;
  return text.substr(0, limit);
}

std::string format_size(std::size_t bytes) {
  constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024; value /= 1024) ++unit;
  return format("{:.4g} {}", value, units[unit]);
}

}  // namespace ringfeed::detail
