#include <charconv>
#include <cmath>
#include <optional>
#include <string>

#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <ringfeed/size.hpp>

#include "fail.hpp"
#include "text.hpp"

namespace ringfeed {
namespace {

std::optional<double> bytes_in(const std::string& unit) {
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
  const std::string trimmed =
      boost::to_lower_copy(boost::trim_copy(std::string(text)), std::locale::classic());
  const char* const end = trimmed.data() + trimmed.size();
  double number = -1;
  const auto parsed = std::from_chars(trimmed.data(), end, number, std::chars_format::fixed);
  const auto unit = bytes_in(boost::trim_copy(std::string(parsed.ptr, end)));
  if (parsed.ec != std::errc{} || !unit || !(number >= 0 && number * *unit <= largest_exact)) {
    detail::fail(Errc::invalid_argument, "{} is not a size; write it like 4096, 64KiB or 1.5GB",
                 detail::quote(text));
  }
  return static_cast<std::size_t>(std::llround(number * *unit));
}

}  // namespace ringfeed
