// The fields are documented and stable: add to them, and never rename one.
#include <nlohmann/json.hpp>

#include "explain.hpp"
#include "views.hpp"

namespace ringfeed::tools {
namespace {

using Json = nlohmann::ordered_json;

constexpr int json_version = 1;

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

template <class Range, class Convert>
Json array_of(const Range& range, Convert convert) {
  Json array = Json::array();
  for (const auto& each : range) array.push_back(convert(each));
  return array;
}

Json dims_of(const Shape& shape) { return std::vector(shape.begin(), shape.end()); }

// All in ASCII, so that no terminal acts on it.
std::string serialise(const Json& json, bool one_line) {
  return json.dump(one_line ? -1 : 2, ' ', true, Json::error_handler_t::replace) + '\n';
}

void add_party(Json& json, const PartyReading& party, const Activity& activity) {
  json["state"] = name_of(party.state);
  json["pid"] = party.pid != 0 ? Json(party.pid) : Json();
  json["command"] = or_null(party.command);
  json["datasets_per_second"] = activity.datasets_per_second;
  json["bytes_per_second"] = activity.bytes_per_second;
  json["wait_share"] = activity.wait_share;
  json["waited_seconds"] = party.waited;
  json["waiting_seconds"] = or_null(party.waiting_for);
}

Json seat_json(const SeatReport& seat, std::ptrdiff_t index) {
  Json json;
  json["seat"] = index;
  add_party(json, seat.receiver, seat);
  json["datasets"] = seat.datasets;
  json["bytes"] = seat.bytes;
  json["copied_bytes"] = seat.copied_bytes;
  Json& drain = json["drain"];
  if (seat.device.empty()) return json;
  drain["device"] = seat.device;
  drain["cpu"] = or_null(seat.drain_cpu);
  drain["bytes"] = seat.device_bytes;
  drain["bytes_per_second"] = seat.device_bytes_per_second;
  drain["refused_pins"] = seat.refused_pins;
  return json;
}

Json lane_json(const LaneReport& lane) {
  Json json;
  json["lane"] = lane.index;
  add_party(json, lane.sender, lane);
  json["reason"] = or_null(lane.reason);
  json["datasets"] = lane.datasets;
  json["bytes"] = lane.bytes;
  json["fill"] = lane.fill;
  json["waiting_datasets"] = lane.waiting_datasets;
  json["waiting_bytes"] = lane.waiting_bytes;
  json["kept_bytes"] = lane.kept_bytes;
  json["reserved_seconds"] = or_null(lane.reserved_for);
  return json;
}

Json dataset_json(const DatasetSummary& dataset) {
  const auto tensor_json = [](const TensorSummary& tensor) {
    return Json{{"key", or_null(tensor.key)},
                {"dtype", dtype_name(tensor.dtype)},
                {"shape", dims_of(tensor.shape)}};
  };
  return {{"lane", dataset.lane},
          {"waiting", dataset.waiting},
          {"sliced", dataset.sliced},
          {"name", or_null(dataset.name)},
          {"tensors", array_of(dataset.tensors, tensor_json)}};
}

Json verdict_json(const Report& report) {
  const Verdict& verdict = report.verdict;
  return {{"code", verdict.code},         {"lanes", verdict.lanes},
          {"healthy", verdict.healthy()}, {"stalled", verdict.stalled},
          {"headline", verdict.headline}, {"evidence", verdict.evidence},
          {"advice", verdict.advice},     {"notes", report.notes}};
}

Json channel_json(const Report& report) {
  const Geometry& geometry = report.geometry;
  Json json;
  json["name"] = or_null(report.name);
  json["path"] = report.path;
  json["feeds"] = or_null(report.feeds);
  json["senders"] = geometry.fixed_senders != 0 ? Json(geometry.lanes) : Json();
  json["ordered"] = geometry.ordered != 0;
  json["depth"] = geometry.depth != 0 ? Json(geometry.depth) : Json();
  json["capacity_bytes"] = geometry.capacity;
  json["memory_bytes"] = report.memory_bytes;
  json["interval_seconds"] = report.interval;
  json["quiet_seconds"] = report.quiet_for;
  json["receivers"] = array_of(report.seats, [&](const SeatReport& seat) {
    return seat_json(seat, &seat - report.seats.data());
  });
  json["lanes"] = array_of(report.lanes, lane_json);
  json["next"] = array_of(report.datasets, dataset_json);
  json["verdict"] = verdict_json(report);
  return json;
}

Json table_json(const TableReport& table) {
  Json json;
  json["name"] = or_null(table.name);
  json["path"] = table.path;
  json["kind"] = table.kind;
  json["version"] = or_null(table.version);
  json["users"] = table.users;
  json["entries"] = table.stats.entries;
  json["bytes"] = table.stats.bytes;
  json["capacity_bytes"] = table.stats.capacity;
  json["memory_bytes"] = table.memory_bytes;
  json["hits"] = table.stats.hits;
  json["misses"] = table.stats.misses;
  json["hit_rate"] = or_null(table.hit_rate());
  return json;
}

void add_figures(Json& json, const Figures& figures) {
  for (const auto& [key, value] : figures) {
    const bool is_count = key.find("second") == std::string_view::npos && std::abs(value) < 1e18;
    json[key] = is_count ? Json(static_cast<std::int64_t>(value)) : Json(value);
  }
}

Json patterns_json(const Survey& survey, Pattern pattern) {
  const auto member_json = [](const Member& member) {
    Json json{{"role", member.role},
              {"state", name_of(member.party.state)},
              {"pid", member.party.pid != 0 ? Json(member.party.pid) : Json()},
              {"command", or_null(member.party.command)}};
    add_figures(json, member.figures);
    return json;
  };
  Json all = Json::array();
  for (const PatternReport& report : survey.patterns) {
    if (report.pattern != pattern) continue;
    const Verdict& verdict = report.verdict;
    Json json{{"name", or_null(report.name)}, {"path", report.path}};
    add_figures(json, report.figures);
    json["members"] = array_of(report.members, member_json);
    json["verdict"] = {{"code", verdict.code},
                       {"healthy", verdict.healthy()},
                       {"stalled", verdict.stalled},
                       {"headline", verdict.headline},
                       {"advice", verdict.advice}};
    all.push_back(std::move(json));
  }
  return all;
}

Json loader_json(const LoaderReport& loader) {
  return {{"pid", loader.pid},
          {"command", loader.command},
          {"dataset", loader.dataset},
          {"stage", loader.stage},
          {"change", or_null(loader.change)},
          {"gain", loader.gain},
          {"headline", loader.headline},
          {"advice", loader.advice},
          {"sharing", or_null(loader.sharing)}};
}

Json item_json(const Item& item, Bytes message) {
  Json json;
  json["item"] = item.index;
  json["offset"] = item.offset;
  json["kind"] = role_of(item);
  json["dtype"] = holds_tensor(item) ? Json(std::string(dtype_name(item.dtype))) : Json();
  json["shape"] = holds_tensor(item) ? dims_of(item.shape) : Json();
  json["text"] = holds_text(item) ? Json(std::string(as_text(item.payload))) : Json();
  json["slice"] = item.slice;
  json["slices"] = item.slices;
  json["payload_offset"] = item.payload.data() - message.data();
  json["payload_bytes"] = item.payload.size();
  return json;
}

}  // namespace

std::string json_view(const Survey& survey, bool one_line) {
  const Json channels = array_of(survey.reports, channel_json);
  return serialise({{"version", json_version},
                    {"channels", channels},
                    {"tables", array_of(survey.tables, table_json)},
                    {"queues", patterns_json(survey, Pattern::queue)},
                    {"streams", patterns_json(survey, Pattern::stream)},
                    {"loaders", array_of(survey.loaders, loader_json)},
                    {"errors", survey.errors}},
                   one_line);
}

std::string json_view(const Explanation& explanation) {
  const auto& [message, items, fault] = explanation;
  Json json{{"version", json_version}, {"items", Json::array()}, {"fault", nullptr}};
  for (const Item& item : items) json["items"].push_back(item_json(item, message));
  if (fault)
    json["fault"] = {{"item", fault->item},
                     {"field", fault->field},
                     {"offset", fault->offset},
                     {"message", fault->text}};
  return serialise(json, false);
}

}  // namespace ringfeed::tools
