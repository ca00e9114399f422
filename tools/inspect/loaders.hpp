// What the Python loaders say of themselves: the last lines of their report().
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "arguments.hpp"
#include "processes.hpp"

namespace ringfeed::tools {

struct LoaderReport {
  pid_t pid = 0;
  std::string command;
  std::string dataset;
  std::string stage;
  std::optional<std::string> change;
  double gain = 1;
  std::string headline;
  std::string advice;
  std::optional<std::string> sharing;
};

/// Those of the processes that the arguments ask for. If they name a channel, of its `receivers`.
std::vector<LoaderReport> find_loaders(const InspectArguments& arguments,
                                       const std::vector<pid_t>& receivers);

}  // namespace ringfeed::tools
