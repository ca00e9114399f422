#pragma once

#include <optional>
#include <string>
#include <vector>

#include "arguments.hpp"
#include "processes.hpp"

namespace ringfeed::tools {

struct Channel {
  std::optional<std::string> name;
  std::string path;  // inspect-ring finds it by this.
  FileIdentity identity;
  SegmentFile file;
  std::vector<Opening> openings;

  bool is_still_there() const;
};

struct Discovery {
  std::vector<Channel> channels;
  /// About files that look like channels and cannot be read.
  std::vector<std::string> errors;
};

/// The channels that the arguments ask for; after an unnamed one, those that may feed it. Throws
/// if they name one, or a process, that is not there.
Discovery discover(const InspectArguments& arguments);

/// The names that have a file in `directory`, and the path of such a file.
std::vector<std::string> channel_names(const std::string& directory);
std::string channel_path(const std::string& directory, const std::string& name);

}  // namespace ringfeed::tools
