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

/// Read-only. Throws unless it is a plain file, and sets errno if it returns nothing.
Descriptor open_plain(const std::string& path);

/// Whether RINGFEED_DIR is set.
bool is_directory_chosen();

/// What follows `prefix` in the names of the files in `directory` that start with it.
std::vector<std::string> names_after(std::string_view prefix, const std::string& directory);
std::string channel_path(const std::string& directory, const std::string& name);

}  // namespace ringfeed::tools
