// Queues and streams. Both are shown as some figures, their parties and a verdict.
#pragma once

#include <map>

#include "report.hpp"

namespace ringfeed::tools {

/// The key is that of the JSON. One that ends in _bytes is shown as a size.
using Figures = std::vector<std::pair<std::string_view, double>>;

struct Member {
  const char* role;
  PartyReading party;
  Figures figures;

  double operator[](std::string_view key) const;
};

struct PatternReport {
  Pattern pattern = Pattern::queue;
  std::optional<std::string> name;
  std::string path;
  Figures figures;
  std::vector<Member> members;
  Verdict verdict;
  bool ever_moved = false;  // While this process has looked.

  const char* noun() const { return naming_of(pattern).noun; }
  std::string label() const { return printable(name.value_or(path)); }
  double operator[](std::string_view key) const;
};

/// The pattern of the queue or stream that a name or a path stands for, unless it is a channel's.
std::optional<Pattern> pattern_of(const std::string& text);

/// Measures those that the arguments ask for, over the time between begin() and end().
class PatternObserver {
 public:
  /// Returns whether any has a process, and so is worth measuring.
  bool begin(const InspectArguments& arguments, std::vector<std::string>& errors);
  std::vector<PatternReport> end(double stall_after, std::vector<std::string>& errors);

 private:
  struct Progress {
    double count = 0;
    Nanoseconds since{};
    bool ever_moved = false;
  };

  Nanoseconds began_{};
  std::vector<std::pair<Channel, PatternReport>> firsts_;
  std::map<FileIdentity, Progress> progress_;
};

// In files of their own.
PatternReport read_pattern(const Channel& segment);
Verdict judge_pattern(const PatternReport& first, const PatternReport& last);

}  // namespace ringfeed::tools
