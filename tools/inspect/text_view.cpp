#include <algorithm>

#include "grid.hpp"
#include "views.hpp"

namespace ringfeed::tools {
namespace {

constexpr auto left = Grid::Align::left;
constexpr auto right = Grid::Align::right;
constexpr std::size_t most_datasets = 3;
constexpr std::size_t most_tensors = 8;

Grid::Cell state_cell(State state) {
  const bool failed = state == State::dead || state == State::aborted || state == State::corrupt;
  const Style style = failed                    ? Style::bad
                      : state == State::stopped ? Style::warning
                      : state == State::alive   ? Style::good
                                                : Style::plain;
  return {name_of(state), style};
}

Style style_of(const Verdict& verdict) {
  if (!verdict.healthy()) return Style::bad;
  const std::string_view code = verdict.code;
  return code == "balanced" || code == "idle" ? Style::good : Style::warning;
}

std::string pid_of(const PartyReading& party) {
  return party.pid != 0 ? std::to_string(party.pid) : "-";
}

std::string headline_of(const Verdict& verdict) {
  return (verdict.stalled ? "stalled: " : "") + verdict.headline;
}

std::string if_any(std::size_t bytes) { return bytes != 0 ? format_bytes(bytes) : ""; }

std::span<const double> latest(const std::vector<double>& values, std::size_t most) {
  return std::span(values).last(std::min(values.size(), most));
}

std::string rate_graph(const Terminal& terminal, const Report& report, std::size_t width) {
  const auto rates = latest(report.history.datasets_per_second, width);
  return terminal.graph(rates, *std::ranges::max_element(rates));
}

std::size_t count_feeders(const Survey& survey, const Report& report) {
  return static_cast<std::size_t>(std::ranges::count(survey.reports, report.path, &Report::feeds));
}

/// One channel in full.
class ChannelText {
 public:
  ChannelText(const Report& report, const Terminal& terminal)
      : report_(report), terminal_(terminal), measured_(report.interval > 0) {}

  std::string draw(std::size_t feeders, bool live, std::size_t rows) const {
    std::string top = heading(feeders) + '\n' + seats() + '\n';
    std::string extras = reasons() + datasets();
    if (!extras.empty()) extras += '\n';
    std::string graphs = live ? history() + '\n' : "";
    std::string bottom = verdict(true);
    if (!live) return top + lanes(report_.lanes.size()) + extras + bottom;

    // The verdict must stay on the screen.
    const auto rows_for_lanes = [&] {
      const auto used = std::ranges::count(top + extras + graphs + bottom, '\n') + 3;
      return rows - std::min(rows, static_cast<std::size_t>(used));
    };
    const std::size_t least = std::min<std::size_t>(report_.lanes.size(), 4);
    for (std::string* const part : {&extras, &graphs, &top}) {
      if (rows_for_lanes() < least) part->clear();
    }
    if (rows_for_lanes() < least) bottom = verdict(false);
    return top + lanes(std::max<std::size_t>(rows_for_lanes(), 1)) + extras + graphs + bottom;
  }

 private:
  std::string heading(std::size_t feeders) const {
    const Geometry& geometry = report_.geometry;
    std::vector<std::string> facts{(geometry.fixed_senders != 0 ? "" : "up to ") +
                                   counted(geometry.lanes, "sender")};
    if (geometry.ordered != 0) facts.emplace_back("ordered");
    if (geometry.depth != 0) facts.push_back(format("depth {}", geometry.depth));
    facts.push_back(format("capacity {}", format_bytes(geometry.capacity)));
    facts.push_back(format("{} in use", format_bytes(report_.memory_bytes)));
    if (feeders != 0) facts.push_back(counted(feeders, "index channel"));
    return paragraph(terminal_, "", format("Channel {}: {}", report_.label(), join(facts, ", ")),
                     Style::bold);
  }

  std::string rate(double value) const { return measured_ ? format_number(value) : ""; }
  std::string byte_rate(double value) const { return measured_ ? format_bytes(value) : ""; }
  std::string waits(const Activity& activity) const {
    return measured_ ? format_percent(activity.wait_share) : "";
  }

  std::string seats() const {
    Grid table({{"SEAT", right, 1},
                {"RECEIVER", right, 0},
                {"COMMAND", left, 2},
                {"STATE", left, 0},
                {"WAITS", right, 9},
                {"DATASETS/S", right, 8},
                {"BYTES/S", right, 6},
                {"TOTAL", right, 3},
                {"COPIED", right, 4},
                {"DRAIN", left, 7}});
    for (const SeatReport& seat : report_.seats) {
      std::string drain = printable(seat.device);
      if (seat.drain_cpu) drain += format(", CPU {}", *seat.drain_cpu);
      if (!drain.empty() && measured_) {
        drain += format(", {}/s", format_bytes(seat.device_bytes_per_second));
      }
      if (seat.refused_pins != 0) drain += format(", {} pins refused", seat.refused_pins);
      const double copied = static_cast<double>(seat.copied_bytes) /
                            static_cast<double>(std::max({seat.bytes, seat.copied_bytes, 1UL}));
      table.add({{report_.seats.size() > 1 ? std::to_string(&seat - report_.seats.data()) : ""},
                 {pid_of(seat.receiver)},
                 {printable(seat.receiver.command)},
                 state_cell(seat.receiver.state),
                 {waits(seat)},
                 {rate(seat.datasets_per_second)},
                 {byte_rate(seat.bytes_per_second)},
                 {format_number(static_cast<double>(seat.datasets))},
                 {format_percent(copied)},
                 {drain}});
    }
    return table.draw(terminal_);
  }

  // If they are too many, those that the verdict is about go first.
  std::vector<const LaneReport*> choose_lanes(std::size_t most) const {
    const auto& blamed = report_.verdict.lanes;
    const auto is_blamed = [&](const LaneReport& lane) {
      return std::ranges::find(blamed, lane.index) != blamed.end();
    };
    const auto all_blamed =
        static_cast<std::size_t>(std::ranges::count_if(report_.lanes, is_blamed));
    std::size_t spare = most - std::min(most, all_blamed);
    std::vector<const LaneReport*> chosen;
    for (const LaneReport& lane : report_.lanes) {
      if (chosen.size() == most || (!is_blamed(lane) && spare == 0)) continue;
      if (!is_blamed(lane)) --spare;
      chosen.push_back(&lane);
    }
    return chosen;
  }

  std::string lanes(std::size_t most) const {
    if (report_.lanes.empty()) return "";
    Grid table({{"LANE", right, 0},
                {"SENDER", right, 8},
                {"STATE", left, 0},
                {"FILL", left, 0},
                {"READY", right, 7},
                {"WAITS", right, 9},
                {"DATASETS/S", right, 6},
                {"BYTES/S", right, 3},
                {"TOTAL", right, 1},
                {"KEPT", right, 5},
                {"RESERVED", right, 4}});
    const std::vector<const LaneReport*> chosen = choose_lanes(most);
    for (const LaneReport* const lane : chosen) {
      table.add({{std::to_string(lane->index)},
                 {pid_of(lane->sender)},
                 state_cell(lane->sender.state),
                 {terminal_.bar(lane->fill, terminal_.columns < 60 ? 6 : 10)},
                 {std::to_string(lane->waiting_datasets)},
                 {waits(*lane)},
                 {rate(lane->datasets_per_second)},
                 {byte_rate(lane->bytes_per_second)},
                 {format_number(static_cast<double>(lane->datasets))},
                 {if_any(lane->kept_bytes)},
                 {lane->reserved_for ? format_seconds(*lane->reserved_for) : ""}});
    }
    const std::size_t hidden = report_.lanes.size() - chosen.size();
    return table.draw(terminal_) + (hidden != 0 ? format("and {} more\n\n", hidden) : "\n");
  }

  std::string reasons() const {
    std::string text;
    for (const LaneReport& lane : report_.lanes) {
      if (lane.sender.state != State::aborted) continue;
      text +=
          paragraph(terminal_, "Aborted: ", format("lane {}: {}", lane.index, quote(lane.reason)));
    }
    return text;
  }

  static std::string describe(const DatasetSummary& dataset) {
    std::vector<std::string> parts;
    for (const TensorSummary& tensor : dataset.tensors) {
      if (parts.size() == most_tensors) {
        parts.push_back(format("and {} more", dataset.tensors.size() - most_tensors));
        break;
      }
      parts.push_back((tensor.key.empty() ? "" : printable(tensor.key) + " ") +
                      describe_tensor(tensor.dtype, tensor.shape));
    }
    return (dataset.name.empty() ? "" : quote(dataset.name) + " ") +
           (parts.empty() ? "no tensors" : join(parts, ", ")) +
           (dataset.sliced ? ", in slices" : "");
  }

  // Those that look alike are shown once.
  std::string datasets() const {
    const bool any_waiting = std::ranges::any_of(report_.datasets, &DatasetSummary::waiting);
    std::vector<std::string> shown;
    std::string text;
    for (const DatasetSummary& dataset : report_.datasets) {
      if (dataset.waiting != any_waiting || shown.size() == most_datasets) continue;
      std::string description = describe(dataset);
      if (std::ranges::find(shown, description) != shown.end()) continue;
      text += paragraph(terminal_, any_waiting ? "Next:    " : "Last:    ",
                        format("lane {}: {}", dataset.lane, description));
      shown.push_back(std::move(description));
    }
    return text;
  }

  std::string history() const {
    constexpr std::size_t label_width = 23;
    const std::size_t width = std::clamp<std::size_t>(terminal_.columns, 24, 96) - label_width;
    const History& past = report_.history;
    const auto line = [&](const char* label, const std::string& value, const std::string& graph) {
      return format("{:<15}{:>6}  {}\n", label, value, graph);
    };
    return line("datasets/s", format_number(past.datasets_per_second.back()),
                rate_graph(terminal_, report_, width)) +
           line("receiver waits", format_percent(past.wait_share.back()),
                terminal_.graph(latest(past.wait_share, width), 1)) +
           line("lanes' fill", format_percent(past.fill.back()),
                terminal_.graph(latest(past.fill, width), 1));
  }

  std::string verdict(bool in_full) const {
    const Verdict& verdict = report_.verdict;
    std::string text = paragraph(terminal_, "Verdict: ", headline_of(verdict), style_of(verdict));
    if (in_full) {
      text += paragraph(terminal_, "         ", verdict.evidence);
      for (const std::string& note : report_.notes) text += paragraph(terminal_, "Note:    ", note);
    }
    return text + paragraph(terminal_, "Try:     ", verdict.advice);
  }

  const Report& report_;
  const Terminal& terminal_;
  bool measured_;
};

std::string listing(const Survey& survey, const Terminal& terminal, bool live) {
  Grid table({{"CHANNEL", left, 0},
              {"RECEIVER", right, 6},
              {"COMMAND", left, 2},
              {"SENDERS", right, 5},
              {"FILL", left, 7},
              {"DATASETS/S", right, 8},
              {"BYTES/S", right, 3},
              {"HISTORY", left, 9},
              {"MEMORY", right, 1},
              {"VERDICT", left, 0}});
  std::size_t feeders = 0;
  for (const Report& report : survey.reports) {
    if (report.feeds) {
      ++feeders;
      continue;
    }
    const SeatReport& seat = report.slowest_seat();
    const auto senders = std::ranges::count_if(
        report.lanes, [](const LaneReport& lane) { return lane.sender.present; });
    const std::string awaited =
        report.geometry.fixed_senders != 0 ? format("/{}", report.geometry.lanes) : "";
    table.add({{report.label(), Style::bold},
               {pid_of(seat.receiver)},
               {printable(seat.receiver.command)},
               {std::to_string(senders) + awaited},
               {terminal.bar(report.mean_fill(), 6)},
               {format_number(seat.datasets_per_second)},
               {format_bytes(seat.bytes_per_second)},
               {live ? rate_graph(terminal, report, 12) : ""},
               {format_bytes(report.memory_bytes)},
               {headline_of(report.verdict), style_of(report.verdict)}});
  }
  std::string hint = "`inspect-ring CHANNEL` tells more.";
  if (feeders != 0) {
    hint +=
        format(" Not shown: {}, from a loader to its workers.", counted(feeders, "index channel"));
  }
  return table.draw(terminal) + '\n' + paragraph(terminal, "", hint, Style::faint);
}

std::string tables_text(const std::vector<TableReport>& tables, const Terminal& terminal) {
  Grid rows({{"TABLE", left, 0},
             {"KIND", left, 0},
             {"COMMAND", left, 1},
             {"USERS", right, 0},
             {"ENTRIES", right, 3},
             {"SIZE", right, 0},
             {"CAPACITY", right, 2},
             {"HIT RATE", right, 0}});
  for (const TableReport& table : tables) {
    rows.add(
        {{printable(table.name.value_or(table.path)), Style::bold},
         {printable(table.kind)},
         {printable(table.command)},
         {std::to_string(table.users.size()), table.users.empty() ? Style::warning : Style::plain},
         {std::to_string(table.stats.entries)},
         {table.kind == "disk" ? format_bytes(table.stats.bytes) + " on disk"
                               : format_bytes(table.memory_bytes)},
         {table.kind == "share" || table.kind == "disk" ? "" : format_bytes(table.stats.capacity)},
         {table.hit_rate() ? format_percent(*table.hit_rate()) : "-"}});
  }
  return rows.draw(terminal);
}

std::string figures_text(const Figures& figures) {
  std::vector<std::string> parts;
  for (auto [key, value] : figures) {
    if (value == 0 && !parts.empty()) continue;
    std::string text = format_number(value);
    for (const std::string_view unit : {"_bytes", "_seconds"}) {
      if (!key.ends_with(unit)) continue;
      if (key != "waiting_bytes") key.remove_suffix(unit.size());
      text = unit == "_bytes" ? format_bytes(value) : format_seconds(value);
    }
    parts.push_back(format("{} {}", key, text));
    std::ranges::replace(parts.back(), '_', ' ');
  }
  return join(parts, ", ");
}

std::string pattern_text(const PatternReport& report, const Terminal& terminal) {
  const Verdict& verdict = report.verdict;
  Grid rows({{"ROLE", left, 0},
             {"PROCESS", right, 0},
             {"COMMAND", left, 1},
             {"STATE", left, 0},
             {"FIGURES", left, 2}});
  for (const Member& member : report.members) {
    rows.add({{member.role},
              {pid_of(member.party)},
              {printable(member.party.command)},
              state_cell(member.party.state),
              {figures_text(member.figures)}});
  }
  return paragraph(terminal, report.pattern == Pattern::queue ? "Queue:   " : "Stream:  ",
                   report.label() + ": " + figures_text(report.figures)) +
         (report.members.empty() ? "" : '\n' + rows.draw(terminal) + '\n') +
         paragraph(terminal, "Verdict: ", headline_of(verdict), style_of(verdict)) +
         (verdict.advice.empty() ? "" : paragraph(terminal, "Try:     ", verdict.advice));
}

std::string patterns_listing(const std::vector<PatternReport>& reports, const Terminal& terminal) {
  Grid rows({{"NAME", left, 0},
             {"KIND", left, 0},
             {"USERS", right, 2},
             {"PER SECOND", right, 3},
             {"MEMORY", right, 1},
             {"VERDICT", left, 0}});
  for (const PatternReport& report : reports) {
    rows.add({{report.label(), Style::bold},
              {report.noun()},
              {format_number(report["users"])},
              {format_number(report["got_per_second"] + report["frames_per_second"])},
              {format_bytes(report["memory_bytes"])},
              {headline_of(report.verdict), style_of(report.verdict)}});
  }
  return rows.draw(terminal);
}

std::string loader_text(const LoaderReport& loader, const Terminal& terminal) {
  const std::string title =
      format("{}, in process {} ({})", loader.dataset, loader.pid, loader.command);
  return paragraph(terminal, "Loader:  ", printable(title)) +
         (loader.sharing ? paragraph(terminal, "Sharing: ", printable(*loader.sharing)) : "") +
         paragraph(terminal, "Verdict: ", printable(loader.headline), Style::bold) +
         paragraph(terminal, "Try:     ", printable(loader.advice));
}

std::string channels_text(const Survey& survey, const Terminal& terminal, TextOptions options) {
  const auto shown = static_cast<std::size_t>(
      std::ranges::count_if(survey.reports, [](const Report& report) { return !report.feeds; }));
  constexpr std::size_t fewest_rows = 16;
  const std::size_t rows = terminal.rows / std::max<std::size_t>(shown, 1);
  if (options.listing || (options.live && shown > 1 && rows < fewest_rows)) {
    return listing(survey, terminal, options.live);
  }
  std::vector<std::string> channels;
  for (const Report& report : survey.reports) {
    if (report.feeds) continue;
    channels.push_back(
        ChannelText(report, terminal).draw(count_feeders(survey, report), options.live, rows));
  }
  return join(channels, "\n");
}

}  // namespace

std::string text_view(const Survey& survey, const Terminal& terminal, TextOptions options) {
  std::vector<std::string> parts;
  if (!survey.reports.empty()) parts.push_back(channels_text(survey, terminal, options));
  if (!survey.tables.empty()) parts.push_back(tables_text(survey.tables, terminal));
  if (options.listing && !survey.patterns.empty()) {
    parts.push_back(patterns_listing(survey.patterns, terminal));
  } else {
    for (const PatternReport& each : survey.patterns) parts.push_back(pattern_text(each, terminal));
  }
  for (const LoaderReport& loader : survey.loaders) parts.push_back(loader_text(loader, terminal));
  return parts.empty() && survey.errors.empty() ? "There is no channel.\n" : join(parts, "\n");
}

}  // namespace ringfeed::tools
