#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "words.hpp"

namespace ringfeed::tools {

/// The values are those of the terminal's SGR sequence.
enum class Style { plain = 0, bold = 1, faint = 2, bad = 31, good = 32, warning = 33 };

/// What can be drawn on standard output or error just now.
struct Terminal {
  explicit Terminal(int descriptor);

  std::string paint(Style style, std::string_view text) const;
  /// `share` of `width` cells, filled.
  std::string bar(double share, std::size_t width) const;
  /// A cell for each value, as high as its share of `top`.
  std::string graph(std::span<const double> values, double top) const;

  bool interactive;  // It is a terminal, and can move its cursor.
  bool colour;
  bool unicode;
  std::size_t columns = 1000;
  std::size_t rows = 1000;
};

/// The cells that printable() text takes, and as much of it as fits in `width` of them.
std::size_t width_of(std::string_view text);
std::string_view fit(std::string_view text, std::size_t width);

void print(std::string_view text);
/// One line on standard error, after the program's name. It makes `message` printable().
void complain(std::string_view message);

/// Runs a program's body, and turns an exception into a complaint and an exit status.
int run_program(const std::function<int()>& body) noexcept;

}  // namespace ringfeed::tools
