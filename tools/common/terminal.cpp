#include "terminal.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <clocale>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cwchar>

#include "arguments.hpp"
#include "files.hpp"

namespace ringfeed::tools {
namespace {

std::string_view environment(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr ? value : "";
}

// By name, as containers often name a locale that they do not have.
bool locale_is_utf8() {
  for (const char* const name : {"LC_ALL", "LC_CTYPE", "LANG"}) {
    const std::string_view locale = environment(name);
    if (!locale.empty()) return locale.ends_with("UTF-8") || locale.ends_with("utf8");
  }
  return false;
}

/// Takes the first character off `text`, and returns its cells.
std::size_t take_character(std::string_view& text) {
  std::mbstate_t state{};
  wchar_t character = 0;
  const std::size_t bytes = std::mbrtowc(&character, text.data(), text.size(), &state);
  const bool valid = bytes != 0 && bytes <= text.size();
  text.remove_prefix(valid ? bytes : 1);
  const int cells = valid ? wcwidth(character) : 1;
  return cells < 0 ? 1 : static_cast<std::size_t>(cells);
}

std::size_t steps_of(double share, std::size_t steps) {
  if (!(share > 0)) return 0;
  const double exact = std::min(share, 1.0) * static_cast<double>(steps);
  return std::max<std::size_t>(static_cast<std::size_t>(std::lround(exact)), 1);
}

}  // namespace

Terminal::Terminal(int descriptor)
    : interactive(isatty(descriptor) != 0 && environment("TERM") != "dumb"),
      colour(interactive && environment("NO_COLOR").empty()),
      unicode(locale_is_utf8()) {
  winsize size{};
  if (ioctl(descriptor, TIOCGWINSZ, &size) != 0) return;
  columns = size.ws_col != 0 ? size.ws_col : 80;
  rows = size.ws_row != 0 ? size.ws_row : 24;
}

std::string Terminal::paint(Style style, std::string_view text) const {
  if (!colour || style == Style::plain || text.empty()) return std::string(text);
  return format("\x1b[{}m{}\x1b[0m", static_cast<int>(style), text);
}

std::string Terminal::bar(double share, std::size_t width) const {
  const std::size_t filled = steps_of(share, width);
  std::string cells;
  for (std::size_t cell = 0; cell < width; ++cell) {
    cells += unicode ? (cell < filled ? "█" : "░") : (cell < filled ? "#" : ".");
  }
  return cells;
}

std::string Terminal::graph(std::span<const double> values, double top) const {
  constexpr std::array blocks{"_", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  constexpr std::array letters{"_", ".", ",", "-", "~", "=", "+", "*", "#"};
  std::string cells;
  for (const double value : values) {
    cells += (unicode ? blocks : letters)[steps_of(top > 0 ? value / top : 0, blocks.size() - 1)];
  }
  return cells;
}

std::size_t width_of(std::string_view text) {
  std::size_t cells = 0;
  while (!text.empty()) cells += take_character(text);
  return cells;
}

std::string_view fit(std::string_view text, std::size_t width) {
  std::size_t cells = 0;
  for (std::string_view rest = text; !rest.empty();) {
    const std::size_t taken = text.size() - rest.size();
    cells += take_character(rest);
    if (cells > width) return text.substr(0, taken);
  }
  return text;
}

void print(std::string_view text) { write_all(STDOUT_FILENO, as_bytes(text), "standard output"); }

void complain(std::string_view message) {
  const Terminal terminal(STDERR_FILENO);
  const std::string program = format("{}:", program_invocation_short_name);
  std::fprintf(stderr, "%s %s\n", terminal.paint(Style::bad, program).c_str(),
               printable(message).c_str());
}

int run_program(const std::function<int()>& body) noexcept {
  std::setlocale(LC_CTYPE, "C.UTF-8");  // For width_of(): all our text is UTF-8.
  try {
    return body();
  } catch (const std::bad_alloc&) {
    complain("there is not enough memory");
  } catch (const std::exception& error) {
    complain(error.what());
  }
  return exit_failure;
}

}  // namespace ringfeed::tools
