#include "words.hpp"

#include <array>

#include <fmt/ranges.h>

namespace ringfeed::tools {

std::string format_number(double value) {
  if (value >= 999'500) return format_number(value / 1e6) + "M";
  if (value >= 999.5) return format_number(value / 1e3) + "k";
  std::string text = format("{:.{}f}", value, value < 99.95 ? 1 : 0);
  if (text.ends_with(".0")) text.resize(text.size() - 2);
  return text;
}

std::string format_bytes(double bytes) {
  constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  std::size_t unit = 0;
  for (; bytes >= 999.5 && unit + 1 < units.size(); bytes /= 1024) ++unit;
  return format("{} {}", format_number(bytes), units[unit]);
}

std::string format_seconds(double seconds) {
  if (seconds < 0.9995) return format_number(seconds * 1000) + " ms";
  if (seconds < 120) return format_number(seconds) + " s";
  if (seconds < 7200) return format_number(seconds / 60) + " min";
  return format_number(seconds / 3600) + " h";
}

std::string format_percent(double share) { return format("{:.0f}%", 100 * share); }

std::string counted(std::size_t count, std::string_view noun) {
  return format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  return format("{}", fmt::join(parts, separator));
}

std::string join_dims(std::span<const std::int64_t> dims) {
  return format("{}", fmt::join(dims, ", "));
}

}  // namespace ringfeed::tools
