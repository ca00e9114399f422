#include "loaders.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "discovery.hpp"

namespace ringfeed::tools {
namespace {

constexpr std::size_t bulletin_bytes =
    4 * kib;  // As in python/ringfeed/_loading/accounts/report.py.

std::string read_bulletin(const Descriptor& file) {
  std::string text(bulletin_bytes, ' ');
  return pread(file.get(), text.data(), text.size(), 0) > 0 ? text : "";
}

// Nothing if it has gone, is being rewritten, or is no bulletin of this version.
std::optional<LoaderReport> report_loader(const Opening& opening) {
  try {
    const Descriptor file = open_plain(opening.path);
    const std::string text = read_bulletin(file);
    if (text != read_bulletin(file)) return std::nullopt;
    const auto json = nlohmann::json::parse(text);
    const auto text_or_none = [&](const char* key) {
      const auto value = json.value(key, nlohmann::json());
      return value.is_null() ? std::nullopt : std::optional(value.get<std::string>());
    };
    return LoaderReport{.pid = opening.pid,
                        .command = find_process(opening.pid).value_or(Process()).command,
                        .dataset = json.at("dataset"),
                        .stage = json.at("stage"),
                        .change = text_or_none("change"),
                        .gain = json.at("gain"),
                        .headline = json.at("headline"),
                        .advice = json.at("advice"),
                        .sharing = text_or_none("sharing")};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

// The others are its forked children.
const Opening& owner_of(const std::vector<Opening>& openings) {
  const Opening* owner = &openings.front();
  for (const Opening& each : openings) {
    if (descends_from(owner->pid, each.pid)) owner = &each;
  }
  return *owner;
}

bool may_be_bulletin(std::string_view target) { return target == "/memfd:loader-report (deleted)"; }

}  // namespace

std::vector<LoaderReport> find_loaders(const InspectArguments& arguments,
                                       const std::vector<pid_t>& receivers) {
  std::vector<LoaderReport> reports;
  for (const auto& [identity, openings] : find_openings(may_be_bulletin)) {
    const Opening& owner = owner_of(openings);
    if (arguments.pid && !descends_from(owner.pid, *arguments.pid)) continue;
    if (arguments.channel && std::ranges::count(receivers, owner.pid) == 0) continue;
    if (auto report = report_loader(owner)) reports.push_back(std::move(*report));
  }
  return reports;
}

}  // namespace ringfeed::tools
