#pragma once

#include <acl/acl_tdt.h>

#include <vector>

#include <ringfeed/shape.hpp>

#include "heap.hpp"

struct acltdtDataItem {
  acltdtTensorType kind = ACL_TENSOR_DATA_UNDEFINED;
  aclDataType dtype = ACL_DT_UNDEFINED;
  ringfeed::Shape dims{};
  void* data = nullptr;
  std::size_t bytes = 0;
  bool received = false;  // If so, its dataset frees it.
};

struct acltdtDataset {
  /// A message, and the items that point into it.
  struct Received {
    ringfeed::detail::HeapBytes memory;
    std::size_t room = 0;
    std::vector<acltdtDataItem> items;
  };

  std::size_t size() const { return has_received ? current.items.size() : added.size(); }
  acltdtDataItem* item(std::size_t index) const {
    return has_received ? const_cast<acltdtDataItem*>(&current.items[index]) : added[index];
  }

  std::vector<acltdtDataItem*> added;
  bool has_received = false;
  Received current;
  Received spare;  // A receive that fails must leave `current` as it was.
};
