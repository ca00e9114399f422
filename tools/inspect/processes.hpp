// What /proc says about the parties to a channel.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "segment_file.hpp"
#include "words.hpp"

namespace ringfeed::tools {

struct Process {
  std::string command;
  pid_t parent = 0;
  bool stopped = false;  // By a signal or a debugger.
};

std::optional<Process> find_process(pid_t pid);
/// A process counts as its own descendant.
bool descends_from(pid_t pid, pid_t ancestor);

/// A descriptor that some process has for what may be a segment.
struct Opening {
  pid_t pid = 0;
  std::string path;                                        // In /proc.
  std::string target;                                      // What that process opened.
  std::vector<std::pair<std::size_t, std::size_t>> locks;  // The first and last byte of each.

  bool holds(std::size_t byte) const;
};

bool may_be_segment(std::string_view target);

/// Of all the processes that this user may look into.
std::map<FileIdentity, std::vector<Opening>> find_openings(
    bool (*is_wanted)(std::string_view target) = may_be_segment);

}  // namespace ringfeed::tools
