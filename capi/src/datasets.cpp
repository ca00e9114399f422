// The functions on items and datasets.
#include "datasets.hpp"

#include <algorithm>

#include "boundary.hpp"

using ringfeed::Errc;
using ringfeed::Shape;
using ringfeed::detail::fail;
using namespace ringfeed::detail::acltdt;

acltdtDataItem* acltdtCreateDataItem(acltdtTensorType kind, const int64_t* dims, size_t rank,
                                     aclDataType dtype, void* data, size_t bytes) {
  return guarded([&] {
    if (rank > Shape::max_rank || (dims == nullptr) != (rank == 0)) {
      fail(Errc::invalid_argument, "the rank is {}; make it 1 to {} with dims, or 0 with null",
           rank, Shape::max_rank);
    }
    if (kind == ACL_TENSOR_DATA_TENSOR) {
      return new acltdtDataItem{kind, dtype, Shape(std::span(dims, rank)), data, bytes};
    }
    if (rank != 0) fail(Errc::invalid_argument, "only a tensor has dims; give a marker none");
    return new acltdtDataItem{kind};
  });
}

aclError acltdtDestroyDataItem(acltdtDataItem* item) {
  return guarded([&]() -> aclError {
    if (not_null(item, "item").received) {
      fail(Errc::invalid_argument, "the item was received; destroy only its dataset");
    }
    delete item;
    return ACL_SUCCESS;
  });
}

acltdtTensorType acltdtGetTensorTypeFromItem(const acltdtDataItem* item) {
  return item != nullptr ? item->kind : ACL_TENSOR_DATA_UNDEFINED;
}

aclDataType acltdtGetDataTypeFromItem(const acltdtDataItem* item) {
  return item != nullptr ? item->dtype : ACL_DT_UNDEFINED;
}

void* acltdtGetDataAddrFromItem(const acltdtDataItem* item) {
  return item != nullptr ? item->data : nullptr;
}

size_t acltdtGetDataSizeFromItem(const acltdtDataItem* item) {
  return item != nullptr ? item->bytes : 0;
}

size_t acltdtGetDimNumFromItem(const acltdtDataItem* item) {
  return item != nullptr ? item->dims.size() : 0;
}

aclError acltdtGetDimsFromItem(const acltdtDataItem* item, int64_t* dims, size_t room) {
  return guarded([&]() -> aclError {
    const Shape& shape = not_null(item, "item").dims;
    if (room < shape.size() || (dims == nullptr) != (room == 0)) {
      fail(Errc::invalid_argument,
           "there is room for {} dims of {}; give an array for them all, or null and 0 for none",
           room, shape.size());
    }
    std::ranges::copy(shape, dims);
    return ACL_SUCCESS;
  });
}

aclError acltdtGetSliceInfoFromItem(const acltdtDataItem* item, size_t* count, size_t* id) {
  return guarded([&]() -> aclError {
    not_null(item, "item");
    not_null(count, "count");
    not_null(id, "id");
    *count = *id = 0;
    return ACL_SUCCESS;
  });
}

acltdtDataset* acltdtCreateDataset() {
  return guarded([] { return new acltdtDataset; });
}

aclError acltdtDestroyDataset(acltdtDataset* dataset) {
  return guarded([&]() -> aclError {
    delete &not_null(dataset, "dataset");
    return ACL_SUCCESS;
  });
}

aclError acltdtAddDataItem(acltdtDataset* dataset, acltdtDataItem* item) {
  return guarded([&]() -> aclError {
    not_null(item, "item");
    if (not_null(dataset, "dataset").has_received) {
      return refuse(ACL_ERROR_FEATURE_UNSUPPORTED, "the dataset has received; add to a new one");
    }
    dataset->added.push_back(item);
    return ACL_SUCCESS;
  });
}

acltdtDataItem* acltdtGetDataItem(const acltdtDataset* dataset, size_t index) {
  return index < acltdtGetDatasetSize(dataset) ? dataset->item(index) : nullptr;
}

size_t acltdtGetDatasetSize(const acltdtDataset* dataset) {
  return dataset != nullptr ? dataset->size() : 0;
}

const char* acltdtGetDatasetName(const acltdtDataset* dataset) {
  return dataset != nullptr ? "" : nullptr;
}
