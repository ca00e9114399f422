#pragma once

#include <vector>

#include <ringfeed/detail/storage.hpp>

#include "slice_tracker.hpp"

namespace ringfeed::detail {

/// What has arrived so far of one lane's sliced dataset.
struct Assembly {
  explicit Assembly(std::size_t max_dataset) : tracker(max_dataset) {}

  void start(const Item& first_slice, StorageRef buffer) {
    placed.resize(items.size() + 1);
    gathered.resize(items.size() + 1);
    placed.back() = std::move(buffer);
    Item& item = items.emplace_back(first_slice);
    item.index = static_cast<std::uint32_t>(items.size() - 1);
    item.payload = {};
  }

  void gather(Bytes slice) {
    gathered.back().insert(gathered.back().end(), slice.begin(), slice.end());
    items.back().payload = gathered.back();
  }

  SliceTracker tracker;
  // One of each for every item. A large tensor is in `placed`, at its destination already; anything
  // else is in `gathered`.
  std::vector<Item> items;
  std::vector<StorageRef> placed;
  std::vector<std::vector<std::byte>> gathered;
  bool complete = false;
};

}  // namespace ringfeed::detail
