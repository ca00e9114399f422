#include <algorithm>

#include "views.hpp"

namespace ringfeed::tools {
namespace {

/// Gathers samples into families, as the format wants each family in one piece.
class Metrics {
 public:
  /// A name that ends in _total is a counter's.
  template <class Value>
  void add(std::string_view name, const char* help, const std::string& labels, Value value) {
    auto family = std::ranges::find(families_, name, &Family::name);
    if (family == families_.end()) {
      family = families_.insert(
          family,
          {std::string(name), format("# HELP ringfeed_{0} {1}\n# TYPE ringfeed_{0} {2}\n", name,
                                     help, name.ends_with("_total") ? "counter" : "gauge")});
    }
    family->text +=
        format("ringfeed_{}{} {}\n", name, labels.empty() ? "" : "{" + labels + "}", +value);
  }

  std::string text() const {
    std::string whole;
    for (const Family& family : families_) whole += family.text;
    return whole;
  }

 private:
  struct Family {
    std::string name;
    std::string text;
  };

  std::vector<Family> families_;
};

std::string label(std::string_view name, std::string_view value) {
  return format("{}={}", name, escaped(value));
}

void add_seat(Metrics& metrics, const SeatReport& seat, const std::string& labels) {
  metrics.add("receiver_state", "1, with the receiver's state as a label.",
              labels + "," + label("state", name_of(seat.receiver.state)), 1);
  metrics.add("receiver_datasets_total", "Datasets received.", labels, seat.datasets);
  metrics.add("receiver_bytes_total", "Bytes of tensors received.", labels, seat.bytes);
  metrics.add("receiver_copied_bytes_total", "Bytes copied on the host.", labels,
              seat.copied_bytes);
  metrics.add("receiver_wait_seconds_total", "Time spent waiting for datasets.", labels,
              seat.receiver.waited);
  if (seat.device.empty()) return;
  const std::string drain = labels + "," + label("device", seat.device);
  metrics.add("drain_bytes_total", "Bytes copied to the device.", drain, seat.device_bytes);
  metrics.add("drain_refused_pins_total", "Times that the driver would not pin host memory.", drain,
              seat.refused_pins);
}

void add_lane(Metrics& metrics, const LaneReport& lane, const std::string& labels) {
  metrics.add("lane_state", "1, with the sender's state as a label.",
              labels + "," + label("state", name_of(lane.sender.state)), 1);
  metrics.add("lane_datasets_total", "Datasets sent.", labels, lane.datasets);
  metrics.add("lane_bytes_total", "Bytes sent, with their headers.", labels, lane.bytes);
  metrics.add("lane_wait_seconds_total", "Time spent waiting for room.", labels,
              lane.sender.waited);
  metrics.add("lane_fill_ratio", "How full the lane is.", labels, lane.fill);
  metrics.add("lane_waiting_datasets", "Datasets not yet received.", labels, lane.waiting_datasets);
  metrics.add("lane_kept_bytes", "Bytes that a receiver keeps.", labels, lane.kept_bytes);
  metrics.add("lane_reserved_seconds", "The age of an open reservation, or 0.", labels,
              lane.reserved_for.value_or(0));
}

void add_table(Metrics& metrics, const TableReport& table) {
  const std::string labels = label("table", table.name.value_or("")) + "," +
                             label("path", table.path) + "," + label("kind", table.kind);
  metrics.add("table_memory_bytes", "Shared memory in use.", labels, table.memory_bytes);
  metrics.add("table_users", "Processes that have it open.", labels, table.users.size());
  metrics.add("table_hits_total", "Look-ups that found a value.", labels, table.stats.hits);
  metrics.add("table_misses_total", "Look-ups that found none.", labels, table.stats.misses);
}

void add_pattern(Metrics& metrics, const PatternReport& report) {
  const std::string noun = report.noun();
  const std::string labels =
      label(noun, report.name.value_or("")) + "," + label("path", report.path);
  metrics.add(noun + "_healthy", "0 if it has failed or stalled.", labels,
              report.verdict.healthy());
  metrics.add(noun + "_verdict", "1, with the verdict's code as a label.",
              labels + "," + label("code", report.verdict.code), 1);
  for (const auto& [key, value] : report.figures) {
    metrics.add(format("{}_{}", noun, key), "As in inspect-ring's JSON.", labels, value);
  }
}

}  // namespace

std::string prometheus_view(const Survey& survey) {
  Metrics metrics;
  metrics.add("unreadable_channels", "Files that look like channels and cannot be read.", "",
              survey.errors.size());
  for (const Report& report : survey.reports) {
    if (report.feeds) continue;
    // Two directories may each have a channel of one name.
    const std::string channel =
        label("channel", report.name.value_or("")) + "," + label("path", report.path);
    metrics.add("healthy", "0 if the channel is dead or stalled.", channel,
                report.verdict.healthy());
    metrics.add("verdict", "1, with the verdict's code as a label.",
                channel + "," + label("code", report.verdict.code), 1);
    metrics.add("memory_bytes", "Shared memory in use.", channel, report.memory_bytes);
    for (std::size_t seat = 0; seat < report.seats.size(); ++seat) {
      add_seat(metrics, report.seats[seat], format("{},seat=\"{}\"", channel, seat));
    }
    for (const LaneReport& lane : report.lanes) {
      add_lane(metrics, lane, format("{},lane=\"{}\"", channel, lane.index));
    }
  }
  for (const TableReport& table : survey.tables) add_table(metrics, table);
  for (const PatternReport& report : survey.patterns) add_pattern(metrics, report);
  return metrics.text();
}

}  // namespace ringfeed::tools
