// The ways to print a survey. docs/inspect-ring.md describes each.
#pragma once

#include <string>

#include "observer.hpp"
#include "terminal.hpp"

namespace ringfeed::tools {

struct TextOptions {
  bool listing;  // A line for each channel, and no more.
  bool live;     // With graphs, and no more lanes than the terminal has rows for.
};

std::string text_view(const Survey& survey, const Terminal& terminal, TextOptions options);
std::string json_view(const Survey& survey, bool one_line);
std::string prometheus_view(const Survey& survey);

}  // namespace ringfeed::tools
