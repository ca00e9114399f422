#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <string>

#include <ringfeed/size.hpp>

#include "fail.hpp"
#include "text.hpp"

namespace ringfeed {
namespace {

std::string_view trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

std::optional<double> bytes_in(std::string_view spelled) {
  std::string unit(spelled);
  for (char& letter : unit) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  if (unit.empty() || unit == "b") return 1;

  const std::size_t prefix = std::string_view("kmgt").find(unit.front());
  const std::string rest = unit.substr(1);
  if (prefix == std::string_view::npos) return std::nullopt;
  if (rest.empty() || rest == "ib") return std::pow(1024, prefix + 1);
  if (rest == "b") return std::pow(1000, prefix + 1);
  return std::nullopt;
}

}  // namespace

std::size_t parse_size(std::string_view text) {
  constexpr double largest_exact = 0x1p53;
  const std::string_view trimmed = trim(text);
  const char* const end = trimmed.data() + trimmed.size();
  double number = -1;
  const auto parsed = std::from_chars(trimmed.data(), end, number, std::chars_format::fixed);
  const auto unit = bytes_in(trim({parsed.ptr, end}));
  if (parsed.ec != std::errc{} || !unit || !(number >= 0 && number * *unit <= largest_exact)) {
    detail::fail(Errc::invalid_argument, "{} is not a size; write it like 4096, 64KiB or 1.5GB",
                 detail::quote(text));
  }
  return static_cast<std::size_t>(std::llround(number * *unit));
}

}  // namespace ringfeed
