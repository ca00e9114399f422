#include "tables.hpp"

#include <algorithm>
#include <filesystem>
#include <map>

#include "discovery.hpp"
#include "disk_folder.hpp"
#include "files.hpp"

namespace ringfeed::tools {
namespace {

std::string table_path(const std::string& name) {
  return format("{}/{}{}", channel_directory(), table_prefix, name);
}

std::vector<std::string> paths_for(const std::string& text) {
  if (text.find('/') != std::string::npos) {
    return {text.starts_with("/proc/") ? text.substr(0, text.find('@')) : text};
  }
  std::vector<std::string> paths = tables_named(text);
  for (std::string& each : paths) each = table_path(each);
  return paths;
}

void add_users(TableReport& report, const std::vector<Opening>& openings) {
  for (const Opening& opening : openings) report.users.push_back(opening.pid);
  std::ranges::sort(report.users);
  report.users.erase(std::unique(report.users.begin(), report.users.end()), report.users.end());
  if (!report.users.empty()) {
    report.command = find_process(report.users[0]).value_or(Process()).command;
  }
}

TableReport report_table(const Descriptor& file, const std::string& path,
                         const std::vector<Opening>& openings) {
  TableReport report{summarise_table(file, quote(path)), {}, path, 0, {}, {}};
  const std::string prefix = table_path("");
  if (path.starts_with(prefix)) report.name = path.substr(prefix.size());
  report.memory_bytes = static_cast<std::size_t>(file.status().st_blocks) * 512;
  add_users(report, openings);
  return report;
}

bool is_disk_index(std::string_view target) {
  return target.ends_with(disk_index_suffix) && target.find(disk_table_prefix) != target.npos;
}

// Those that some process has open. The job's table in memory counts their hits.
std::vector<TableReport> find_disk_tables() {
  std::map<std::filesystem::path, std::vector<Opening>> users;
  for (const auto& [identity, openings] : find_openings(is_disk_index)) {
    for (const Opening& each : openings)
      users[std::filesystem::path(each.target).parent_path()].push_back(each);
  }
  std::vector<TableReport> reports;
  for (const auto& [path, openings] : users) {
    if (!path.filename().string().starts_with(disk_table_prefix)) continue;
    const std::string name = path.filename().string().substr(disk_table_prefix.size());
    try {
      const DiskFolder folder(path.parent_path());
      for (const DiskTableSummary& table : folder.tables()) {
        if (table.name != name) continue;
        const TableStats stats{.entries = folder.count_values(name), .bytes = table.bytes};
        reports.push_back({{"disk", folder.about(name, "version"), stats}, {}, path, 0, {}, {}});
        add_users(reports.back(), openings);
      }
    } catch (const Error&) {
      // The folder is another user's, or in a container.
    }
  }
  return reports;
}

}  // namespace

std::optional<double> TableReport::hit_rate() const {
  const double all = static_cast<double>(stats.hits) + static_cast<double>(stats.misses);
  return all > 0 ? std::optional(static_cast<double>(stats.hits) / all) : std::nullopt;
}

std::vector<TableReport> find_tables(const InspectArguments& arguments,
                                     std::vector<std::string>& errors) {
  if (arguments.channel && !is_table(*arguments.channel)) return {};
  auto openings = find_openings();
  std::vector<std::string> paths;
  if (arguments.channel) {
    paths = paths_for(*arguments.channel);
  } else {
    for (const std::string& name : names_after(table_prefix, channel_directory()))
      paths.push_back(table_path(name));
    for (const auto& [identity, each] : openings) paths.push_back(each.front().path);
  }

  const auto is_wanted = [&](pid_t user) { return descends_from(user, *arguments.pid); };
  std::map<FileIdentity, bool> seen;
  std::vector<TableReport> reports;
  for (const std::string& path : paths) {
    try {
      const Descriptor file = open_plain(path);
      if (!file || !has_table_magic(file)) continue;
      const FileIdentity identity = identity_of(file.status());
      if (std::exchange(seen[identity], true)) continue;
      TableReport report = report_table(file, path, openings[identity]);
      if (report.kind == tray_kind && !arguments.channel) continue;  // Its loader tells of it.
      if (!arguments.pid || std::ranges::any_of(report.users, is_wanted)) {
        reports.push_back(std::move(report));
      }
    } catch (const Error& error) {
      if (error.code() != Errc::not_a_segment) errors.emplace_back(error.what());
    }
  }
  for (TableReport& each : arguments.channel ? std::vector<TableReport>() : find_disk_tables()) {
    if (!arguments.pid || std::ranges::any_of(each.users, is_wanted))
      reports.push_back(std::move(each));
  }
  return reports;
}

std::vector<std::string> tables_named(const std::string& name) {
  std::vector<std::string> names = names_after(table_prefix, channel_directory());
  std::erase_if(names,
                [&](const auto& each) { return each != name && !each.starts_with(name + '~'); });
  return names;
}

bool is_table(const std::string& text) {
  const bool is_name = text.find('/') == std::string::npos;
  if (is_name && access(channel_path(channel_directory(), text).c_str(), F_OK) == 0) return false;
  return std::ranges::any_of(paths_for(text), [](const std::string& path) {
    const Descriptor file = open_plain(path);
    return file && has_table_magic(file);
  });
}

}  // namespace ringfeed::tools
