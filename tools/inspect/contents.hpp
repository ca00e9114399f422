// What datasets hold, as far as their headers tell.
#pragma once

#include <string>
#include <vector>

#include "item_reader.hpp"
#include "reading.hpp"

namespace ringfeed::tools {

struct TensorSummary {
  std::string key;  // Its place in the structure, like "image" or "meta.ids.0"; or empty.
  DType dtype;
  Shape shape;
};

struct DatasetSummary {
  std::uint32_t lane = 0;
  bool waiting = true;  // If not, it is the last that an empty lane carried.
  bool sliced = false;
  std::string name;
  std::vector<TensorSummary> tensors;
};

/// The next few of a lane. Records that are not datasets are left out.
std::vector<DatasetSummary> read_datasets(const SegmentFile& file, const LaneReading& lane);

/// The key of each tensor in the structure among `items`, if that is there and sound.
std::vector<std::string> tensor_keys(std::span<const Item> items);

/// "float32[64, 3]".
std::string describe_tensor(DType dtype, const Shape& shape);

}  // namespace ringfeed::tools
