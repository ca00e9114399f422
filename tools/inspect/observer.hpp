#pragma once

#include <functional>
#include <map>

#include "arguments.hpp"
#include "loaders.hpp"
#include "patterns.hpp"
#include "report.hpp"
#include "tables.hpp"

namespace ringfeed::tools {

struct Survey {
  std::vector<Report> reports;
  std::vector<std::string> errors;
  std::vector<TableReport> tables{};
  std::vector<LoaderReport> loaders{};
  std::vector<PatternReport> patterns{};
};

/// Measures channels, and remembers them from one measurement to the next. It keeps none open in
/// between, as that would keep a finished job's memory.
class Observer {
 public:
  /// Lets time go by, and returns false to cut the measurement short.
  using Pause = std::function<bool(Nanoseconds)>;

  explicit Observer(const InspectArguments& arguments) : arguments_(arguments) {}

  /// Takes the interval, unless there is no live party to measure.
  Survey survey(const Pause& pause);

 private:
  struct Memory {
    std::uint64_t progress = 0;
    Nanoseconds progressed_at{};
    bool ever_moved = false;
    History history;
  };

  Survey survey_channels(const Pause& pause);
  static void recall(Report& report, std::span<const Reading> readings, Memory& memory);

  const InspectArguments& arguments_;
  std::map<FileIdentity, Memory> memories_;
  PatternObserver patterns_;
};

}  // namespace ringfeed::tools
