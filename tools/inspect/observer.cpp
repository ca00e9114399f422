#include "observer.hpp"

#include <algorithm>

namespace ringfeed::tools {
namespace {

constexpr int steps_in_interval = 10;
constexpr std::size_t longest_history = 240;

// A counter starts again with a new party.
double rate(std::uint64_t before, std::uint64_t after, double seconds) {
  return after > before && seconds > 0 ? static_cast<double>(after - before) / seconds : 0;
}

template <class Counters>
Activity activity_between(const Counters& before, const Counters& after,
                          PartyReading Counters::*party, double seconds) {
  const double waited = (after.*party).waited - (before.*party).waited;
  return {rate(before.datasets, after.datasets, seconds), rate(before.bytes, after.bytes, seconds),
          seconds > 0 ? std::clamp(waited / seconds, 0.0, 1.0) : 0};
}

LaneReport report_lane(const LaneReading& last, std::span<const Reading> readings, double seconds) {
  const LaneReading unused;
  const auto lane_in = [&](const Reading& reading) -> const LaneReading& {
    const auto lane = std::ranges::lower_bound(reading.lanes, last.index, {}, &LaneReading::index);
    return lane != reading.lanes.end() && lane->index == last.index ? *lane : unused;
  };
  LaneReport report{
      last, activity_between(lane_in(readings.front()), last, &LaneReading::sender, seconds)};
  const double each = 1.0 / static_cast<double>(readings.size());
  for (const Reading& reading : readings) {
    const LaneReading& lane = lane_in(reading);
    if (lane.takeable_records == 0) {
      report.empty_share += each;
    } else if (lane.takeable_records > 1 || lane.sender.waiting_for) {
      report.ahead_share += each;
    }
  }
  return report;
}

Report report_channel(const Channel& channel, std::span<const Reading> readings) {
  const Reading& first = readings.front();
  const Reading& last = readings.back();
  Report report;
  report.name = channel.name;
  report.path = channel.path;
  report.geometry = channel.file.geometry();
  report.stopped = last.stopped;
  report.memory_bytes = last.memory_bytes;
  const double seconds = report.interval = seconds_of(last.time - first.time);

  for (std::size_t seat = 0; seat < last.seats.size(); ++seat) {
    const SeatReading& before = first.seats[seat];
    const SeatReading& after = last.seats[seat];
    report.seats.push_back({after, activity_between(before, after, &SeatReading::receiver, seconds),
                            rate(before.device_bytes, after.device_bytes, seconds),
                            rate(before.copied_bytes, after.copied_bytes, seconds)});
  }
  for (const LaneReading& lane : last.lanes) {
    report.lanes.push_back(report_lane(lane, readings, seconds));
    for (DatasetSummary& dataset : read_datasets(channel.file, lane)) {
      report.datasets.push_back(std::move(dataset));
    }
  }
  for (const Reading& reading : readings) {
    const bool backlog = std::ranges::any_of(reading.lanes, [](const LaneReading& lane) {
      return lane.takeable_records != 0 || lane.waiting_datasets != 0;
    });
    if (backlog) report.backlog_share += 1.0 / static_cast<double>(readings.size());
  }
  return report;
}

std::uint64_t progress_of(const Reading& reading) {
  std::uint64_t consumed = 0;
  for (const LaneReading& lane : reading.lanes) consumed += lane.tail;
  return consumed;
}

// If all on one side are in a wait, nothing was received since the last of those began.
template <class Counters>
double shortest_wait(const std::vector<Counters>& side, PartyReading Counters::*member) {
  std::optional<double> shortest;
  for (const Counters& each : side) {
    const PartyReading& party = each.*member;
    if (!party.present) continue;
    const double wait = party.waiting_for.value_or(0);
    shortest = std::min(shortest.value_or(wait), wait);
  }
  return shortest.value_or(0);
}

void append_value(std::vector<double>& values, double value) {
  if (values.size() == longest_history) values.erase(values.begin());
  values.push_back(value);
}

bool feeds_a_sender_of(const Report& feeder, const Report& fed) {
  if (feeder.name || feeder.lanes.size() != 1 || feeder.seats.size() != 1) return false;
  const PartyReading& worker = feeder.seats[0].receiver;
  const pid_t owner = fed.seats[0].receiver.pid;
  const auto is_the_workers = [&](const LaneReport& lane) { return lane.sender.pid == worker.pid; };
  if (worker.pid == owner || feeder.lanes[0].sender.pid != owner ||
      std::ranges::none_of(fed.lanes, is_the_workers)) {
    return false;
  }
  // With one worker, the two channels mirror each other.
  return fed.lanes.size() > 1 || descends_from(worker.pid, owner) ||
         (!worker.present && fed.seats[0].receiver.present);
}

void link_loaders(std::vector<Report>& reports) {
  for (Report& feeder : reports) {
    for (Report& fed : reports) {
      if (!feeds_a_sender_of(feeder, fed)) continue;
      feeder.feeds = fed.path;
      for (LaneReport& lane : fed.lanes) {
        const SeatReport& worker = feeder.seats[0];
        if (lane.sender.pid == worker.receiver.pid) lane.idle_share = worker.wait_share;
      }
    }
  }
}

}  // namespace

const SeatReport& Report::slowest_seat() const {
  return *std::ranges::min_element(seats, {}, [](const SeatReport& seat) {
    if (!seat.receiver.present) return 2.0;
    return seat.receiver.state == State::stopped ? -1.0 : seat.wait_share;
  });
}

double Report::mean_fill() const {
  double sum = 0;
  double counted = 0;
  for (const LaneReport& lane : lanes) {
    sum += lane.fill;
    if (lane.sender.present || lane.fill > 0) ++counted;
  }
  return counted > 0 ? sum / counted : 0;
}

Survey Observer::survey(const Pause& pause) {
  const bool is_for_another =
      arguments_.channel && (is_table(*arguments_.channel) || pattern_of(*arguments_.channel));
  std::vector<std::string> errors;
  const bool is_live = patterns_.begin(arguments_, errors);
  const Nanoseconds end = now() + Nanoseconds(static_cast<std::int64_t>(arguments_.interval * 1e9));
  Survey survey = is_for_another ? Survey() : survey_channels(pause);
  if (is_live) pause(std::max(end - now(), Nanoseconds::zero()));
  survey.patterns = patterns_.end(arguments_.stall_after, errors);
  for (std::string& error : errors) {
    if (std::ranges::count(survey.errors, error) == 0) survey.errors.push_back(std::move(error));
  }
  survey.tables = find_tables(arguments_, survey.errors);
  std::vector<pid_t> receivers;
  for (const Report& report : survey.reports) receivers.push_back(report.seats[0].receiver.pid);
  survey.loaders = find_loaders(arguments_, receivers);
  return survey;
}

Survey Observer::survey_channels(const Pause& pause) {
  Discovery found = discover(arguments_);
  std::vector<Channel>& channels = found.channels;
  std::vector<std::vector<Reading>> readings(channels.size());
  const auto read_all = [&] {
    for (std::size_t nth = channels.size(); nth-- > 0;) {
      try {
        readings[nth].push_back(read_channel(channels[nth]));
      } catch (const Error& error) {
        if (arguments_.channel && nth == 0) throw;
        found.errors.emplace_back(error.what());
        channels.erase(channels.begin() + static_cast<std::ptrdiff_t>(nth));
        readings.erase(readings.begin() + static_cast<std::ptrdiff_t>(nth));
      }
    }
  };
  read_all();
  const bool live = std::ranges::any_of(
      channels, [](const Channel& channel) { return channel.file.is_locked(0, party_bytes); });
  const Nanoseconds step(static_cast<std::int64_t>(arguments_.interval * 1e9 / steps_in_interval));
  for (int steps = 0; live && steps < steps_in_interval && pause(step); ++steps) read_all();

  Survey survey{.reports = {}, .errors = std::move(found.errors)};
  std::map<FileIdentity, Memory> earlier = std::exchange(memories_, {});
  for (std::size_t nth = 0; nth < channels.size(); ++nth) {
    const bool ended = std::ranges::all_of(readings[nth].back().seats, [](const SeatReading& seat) {
      return seat.receiver.state == State::closed;
    });
    if (ended && !arguments_.channel && !channels[nth].is_still_there()) continue;
    const FileIdentity& identity = channels[nth].identity;
    Report& report = survey.reports.emplace_back(report_channel(channels[nth], readings[nth]));
    recall(report, readings[nth], memories_[identity] = std::move(earlier[identity]));
  }
  link_loaders(survey.reports);
  if (arguments_.channel) {  // The others were only for its verdict.
    survey.reports.resize(1);
    survey.reports[0].feeds.reset();
  }
  for (Report& report : survey.reports) judge(report, arguments_.stall_after);
  return survey;
}

void Observer::recall(Report& report, std::span<const Reading> readings, Memory& memory) {
  for (const Reading& reading : readings) {
    const bool is_first = memory.progressed_at == Nanoseconds::zero();
    if (!is_first && progress_of(reading) == memory.progress) continue;
    memory.progress = progress_of(reading);
    memory.progressed_at = reading.time;
    memory.ever_moved = !is_first;
  }
  const Reading& last = readings.back();
  report.ever_moved = memory.ever_moved;
  report.quiet_for = seconds_of(last.time - memory.progressed_at);
  if (!memory.ever_moved) {
    report.quiet_for =
        std::max({report.quiet_for, shortest_wait(last.seats, &SeatReading::receiver),
                  shortest_wait(last.lanes, &LaneReading::sender)});
  }

  append_value(memory.history.datasets_per_second, report.slowest_seat().datasets_per_second);
  append_value(memory.history.wait_share, report.slowest_seat().wait_share);
  append_value(memory.history.fill, report.mean_fill());
  report.history = memory.history;
}

}  // namespace ringfeed::tools
