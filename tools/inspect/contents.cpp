#include "contents.hpp"

#include <algorithm>

namespace ringfeed::tools {
namespace {

constexpr std::size_t datasets_shown = 2;
constexpr std::uint64_t entries_searched = 8;
constexpr std::size_t longest_key = 200;

void find_keys(const Structure& value, const std::string& key, std::vector<std::string>& keys) {
  using Kind = Structure::Kind;
  const Kind kind = value.untagged().kind();
  if (kind == Kind::tensor) keys.at(value.tensor()) = key;
  if (kind != Kind::list && kind != Kind::tuple && kind != Kind::dict) return;

  const std::vector<Structure> children = value.children();
  const std::size_t step = kind == Kind::dict ? 2 : 1;
  for (std::size_t nth = 0; nth < children.size(); nth += step) {
    std::string part = std::to_string(nth / step);
    const Kind key_kind = kind == Kind::dict ? children[nth].untagged().kind() : Kind::none;
    if (key_kind == Kind::text) part = children[nth].text();
    if (key_kind == Kind::integer) part = std::to_string(children[nth].integer());
    const std::string path = key.empty() ? part : format("{}.{}", key, part);
    find_keys(children[nth + step - 1], std::string(truncate_utf8(path, longest_key)), keys);
  }
}

// A loader wraps each batch in tuples of its own, which its user has never seen.
void drop_wrapping(std::vector<std::string>& keys) {
  while (!keys.empty()) {
    const std::size_t dot = keys[0].find_first_not_of("0123456789");
    if (dot == std::string::npos || keys[0][dot] != '.') return;
    const std::string index = keys[0].substr(0, dot + 1);
    const auto is_inside = [&](const std::string& key) { return key.starts_with(index); };
    if (!std::ranges::all_of(keys, is_inside)) return;
    for (std::string& key : keys) key.erase(0, index.size());
  }
}

DatasetSummary summarise(const SegmentFile& file, std::uint32_t lane, const SlotBody& body) {
  const SegmentFile::Record entry = file.record(lane, body);
  const auto& [record, refs] = entry;
  std::vector<Item> items;
  for (ItemReader reader(record); !reader.done();) {
    const auto ref = std::ranges::find(refs, reader.index(), &BlockRef::label);
    // Of a payload in a block, the reader needs only the length.
    const Bytes elsewhere(record.data(), ref != refs.end() ? ref->bytes % (gib * gib) : 0);
    reader.next(items.emplace_back(), ref != refs.end() ? &elsewhere : nullptr);
    if (ref != refs.end()) items.back().payload = {};
  }

  DatasetSummary dataset;
  dataset.lane = lane;
  dataset.sliced = is_slice(items.front().kind);
  std::vector<std::string> keys = tensor_keys(items);
  drop_wrapping(keys);
  for (const Item& item : items) {
    if (item.role == Role::name) dataset.name = truncate_utf8(as_text(item.payload), longest_key);
    if (item.role != Role::tensor) continue;
    dataset.tensors.push_back({keys[dataset.tensors.size()], item.dtype, item.shape});
  }
  return dataset;
}

std::optional<DatasetSummary> read_dataset(const SegmentFile& file, std::uint32_t lane,
                                           std::uint64_t entry) {
  try {
    const std::optional<SlotBody> body = file.entry(lane, entry);
    if (!body || body->kind != ring::Entry::Kind::record) return std::nullopt;
    DatasetSummary dataset = summarise(file, lane, *body);
    if (dataset.sliced && dataset.tensors.empty()) return std::nullopt;
    return dataset;
  } catch (const Error&) {
    return std::nullopt;  // It is a bare ring's, or was overwritten while it was read.
  }
}

}  // namespace

std::vector<DatasetSummary> read_datasets(const SegmentFile& file, const LaneReading& lane) {
  std::vector<DatasetSummary> datasets;
  for (std::uint64_t ahead = 0; ahead < std::min(lane.head - lane.tail, entries_searched);
       ++ahead) {
    if (auto dataset = read_dataset(file, lane.index, lane.tail + ahead)) {
      datasets.push_back(std::move(*dataset));
      if (datasets.size() == datasets_shown || datasets.back().sliced) break;
    }
  }
  if (lane.waiting_datasets != 0) return datasets;
  for (std::uint64_t back = 1; datasets.empty() && back <= std::min(lane.tail, entries_searched);
       ++back) {
    if (auto dataset = read_dataset(file, lane.index, lane.tail - back)) {
      dataset->waiting = false;
      datasets.push_back(std::move(*dataset));
    }
  }
  return datasets;
}

std::vector<std::string> tensor_keys(std::span<const Item> items) {
  std::vector<std::string> keys(
      static_cast<std::size_t>(std::ranges::count(items, Role::tensor, &Item::role)));
  const auto structure = std::ranges::find(items, Role::structure, &Item::role);
  if (structure == items.end()) return keys;
  try {
    find_keys(Structure::parse(structure->payload, keys.size()), "", keys);
  } catch (const FormatError&) {
    // The tensors can be shown without.
  }
  return keys;
}

std::string describe_tensor(DType dtype, const Shape& shape) {
  return format("{}[{}]", dtype_name(dtype), join_dims(shape));
}

}  // namespace ringfeed::tools
