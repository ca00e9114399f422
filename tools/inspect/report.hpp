// All that inspect-ring has to say about a channel: its last Reading, and what went on before that.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "contents.hpp"
#include "reading.hpp"

namespace ringfeed::tools {

/// Over the time that was measured.
struct Activity {
  double datasets_per_second = 0;
  double bytes_per_second = 0;
  double wait_share = 0;
};

struct SeatReport : SeatReading, Activity {
  double device_bytes_per_second = 0;
  double copied_bytes_per_second = 0;
};

struct LaneReport : LaneReading, Activity {
  double empty_share = 0;  // Of the readings, those in which the receiver could take nothing.
  double ahead_share = 0;  // Those in which it could take several datasets, or the lane was full.
  /// For a loader's worker, the share of the time that it waited for indices.
  std::optional<double> idle_share{};
};

struct Verdict {
  const char* code = "";
  std::string headline;  // These three are printable().
  std::string evidence;
  std::string advice;
  std::vector<std::uint32_t> lanes;  // Those that it is about.
  bool fault = false;                // Someone died or failed, or something is corrupt.
  bool blocked = false;              // Someone waits, and nothing was received.
  bool stalled = false;              // That has lasted too long.

  bool healthy() const { return !fault && !stalled; }
};

/// A value for each measurement, the latest last.
struct History {
  std::vector<double> datasets_per_second;
  std::vector<double> wait_share;
  std::vector<double> fill;
};

struct Report {
  std::optional<std::string> name;
  std::string path;
  Geometry geometry{};
  bool stopped = false;
  std::size_t memory_bytes = 0;
  std::vector<SeatReport> seats;
  std::vector<LaneReport> lanes;
  std::vector<DatasetSummary> datasets;

  double interval = 0;
  double backlog_share = 0;  // Of the readings, those in which some record waited.
  double quiet_for = 0;      // Nothing has been received for this long at least.
  bool ever_moved = false;   // While this process has looked.
  History history;

  /// If it carries work to a sender of another channel, as a loader's indices: that one's path.
  std::optional<std::string> feeds;
  Verdict verdict;
  std::vector<std::string> notes;

  /// What to give inspect-ring for it.
  std::string label() const {
    return printable(name && path == channel_path(channel_directory(), *name) ? *name : path);
  }
  /// The receiver that sets the pace.
  const SeatReport& slowest_seat() const;
  double mean_fill() const;
};

/// Sets the verdict and the notes from the rest.
void judge(Report& report, double stall_after);

}  // namespace ringfeed::tools
