#include "patterns.hpp"

#include <algorithm>
#include <set>

#include "discovery.hpp"
#include "files.hpp"

namespace ringfeed::tools {
namespace {

constexpr std::array shared_patterns{Pattern::queue, Pattern::stream};

double figure_in(const Figures& figures, std::string_view key) {
  const auto found = std::ranges::find(figures, key, &Figures::value_type::first);
  return found != figures.end() ? found->second : 0;
}

std::string pattern_path(Pattern pattern, const std::string& name) {
  return format("{}/{}{}", channel_directory(), naming_of(pattern).prefix, name);
}

std::string without_inode(const std::string& path) {
  return path.starts_with("/proc/") ? path.substr(0, path.find('@')) : path;
}

// Read without a check, so that one that is corrupt is still reported as what it is.
Pattern claimed_pattern(const Descriptor& file) {
  Preamble preamble{};
  const bool is_read = file && pread(file.get(), &preamble, sizeof preamble, 0) == sizeof preamble;
  return is_read && preamble.magic == segment_magic ? preamble.geometry.pattern : Pattern::channel;
}

struct Candidate {
  std::optional<std::string> name;
  std::string path;
};

std::vector<Candidate> candidates_for(
    const InspectArguments& arguments,
    const std::map<FileIdentity, std::vector<Opening>>& openings) {
  if (const auto& text = arguments.channel) {
    if (text->find('/') != std::string::npos) return {{std::nullopt, without_inode(*text)}};
    return {{*text, pattern_path(Pattern::queue, *text)},
            {*text, pattern_path(Pattern::stream, *text)}};
  }
  std::vector<Candidate> all;
  for (const Pattern pattern : shared_patterns) {
    for (const std::string& name : names_after(naming_of(pattern).prefix, channel_directory()))
      all.push_back({name, pattern_path(pattern, name)});
  }
  for (const auto& [identity, each] : openings) {
    // As with channels, RINGFEED_DIR leaves out the named ones elsewhere.
    if (arguments.pid || each.front().target.starts_with("/memfd:") || !is_directory_chosen())
      all.push_back({std::nullopt, each.front().path});
  }
  return all;
}

// What counts as progress.
double progress_in(const PatternReport& report) {
  return report.pattern == Pattern::stream ? report["frames"]
                                           : 2 * report["got"] - report["unfinished"];
}

}  // namespace

double Member::operator[](std::string_view key) const { return figure_in(figures, key); }
double PatternReport::operator[](std::string_view key) const { return figure_in(figures, key); }

std::optional<Pattern> pattern_of(const std::string& text) {
  if (text.find('/') != std::string::npos) {
    const Pattern claimed = claimed_pattern(open_plain(without_inode(text)));
    return std::ranges::count(shared_patterns, claimed) != 0 ? std::optional(claimed)
                                                             : std::nullopt;
  }
  if (access(channel_path(channel_directory(), text).c_str(), F_OK) == 0) return std::nullopt;
  for (const Pattern pattern : shared_patterns) {
    if (access(pattern_path(pattern, text).c_str(), F_OK) == 0) return pattern;
  }
  return std::nullopt;
}

bool PatternObserver::begin(const InspectArguments& arguments, std::vector<std::string>& errors) {
  firsts_.clear();
  if (arguments.channel && !pattern_of(*arguments.channel)) return false;
  auto openings = find_openings();
  const auto is_wanted = [&](const Opening& each) {
    return descends_from(each.pid, *arguments.pid);
  };
  std::set<FileIdentity> seen;
  bool is_live = false;
  for (const auto& [name, path] : candidates_for(arguments, openings)) {
    try {
      Descriptor file = open_plain(path);
      if (!file || (!name && claimed_pattern(file) == Pattern::channel)) continue;
      const FileIdentity identity = identity_of(file.status());
      const std::vector<Opening>& users = openings[identity];
      if (!seen.insert(identity).second ||
          (arguments.pid && std::ranges::none_of(users, is_wanted)))
        continue;
      Channel segment{name, path, identity, SegmentFile(std::move(file), quote(path)), users};
      if (segment.file.geometry().pattern == Pattern::channel) continue;
      PatternReport first = read_pattern(segment);
      firsts_.emplace_back(std::move(segment), std::move(first));
      is_live |= !users.empty();
    } catch (const Error& error) {
      const bool is_news = std::ranges::count(errors, error.what()) == 0;
      if (is_news && (name || error.code() != Errc::not_a_segment))
        errors.emplace_back(error.what());
    }
  }
  began_ = now();
  return is_live;
}

std::vector<PatternReport> PatternObserver::end(double stall_after,
                                                std::vector<std::string>& errors) {
  std::vector<PatternReport> reports;
  std::map<FileIdentity, Progress> earlier = std::exchange(progress_, {});
  const double interval = seconds_of(now() - began_);
  for (const auto& [segment, first] : std::exchange(firsts_, {})) {
    try {
      PatternReport last = read_pattern(segment);
      const auto add_rate = [&, &first = first](std::string_view total, std::string_view rate) {
        last.figures.emplace_back(rate, std::max(last[total] - first[total], 0.0) / interval);
      };
      if (last.pattern == Pattern::queue) {
        add_rate("put", "put_per_second");
        add_rate("got", "got_per_second");
      } else {
        add_rate("frames", "frames_per_second");
      }
      last.verdict = judge_pattern(first, last);

      Progress& progress = progress_[segment.identity] =
          earlier.try_emplace(segment.identity, Progress{progress_in(first), began_}).first->second;
      if (progress.count != progress_in(last)) progress = {progress_in(last), now(), true};
      const double quiet = std::max(seconds_of(now() - progress.since), last["quiet_seconds"]);
      last.ever_moved = progress.ever_moved;
      last.verdict.blocked &= progress_in(first) == progress_in(last);
      last.verdict.stalled = last.verdict.blocked && quiet >= stall_after;
      reports.push_back(std::move(last));
    } catch (const Error& error) {
      errors.emplace_back(error.what());
    }
  }
  return reports;
}

}  // namespace ringfeed::tools
