#include <array>
#include <bit>

#include "capi/acltdt.hpp"

namespace {

constexpr aclError invalid = ACL_ERROR_INVALID_PARAM;

acltdtDataItem* make_marker(acltdtTensorType kind) {
  return acltdtCreateDataItem(kind, nullptr, 0, ACL_BOOL, nullptr, 0);
}

}  // namespace

TEST_CASE("the constants have the values that programs were compiled with") {
  CHECK(std::vector<int>{ACL_SUCCESS, ACL_ERROR_NONE, ACL_ERROR_INVALID_PARAM, ACL_ERROR_BAD_ALLOC,
                         ACL_ERROR_FEATURE_UNSUPPORTED, ACL_ERROR_FAILURE, ACL_ERROR_RT_QUEUE_EMPTY,
                         ACL_ERROR_RT_QUEUE_FULL} ==
        std::vector{0, 0, 100000, 200000, 200006, 500001, 207013, 207014});
  CHECK(std::vector<int>{ACL_DT_UNDEFINED, ACL_FLOAT, ACL_INT16, ACL_STRING, ACL_COMPLEX64,
                         ACL_BF16, ACL_COMPLEX32,
                         ACL_FLOAT4_E1M2} == std::vector{-1, 0, 6, 13, 16, 27, 33, 41});
}

TEST_CASE("null is refused, each time in the way of the return type") {
  const Own item(make_marker(ACL_TENSOR_DATA_ABNORMAL));
  const Own dataset(acltdtCreateDataset());
  const auto channel = open_channel(unique_name(), 2);
  std::size_t size = 0;
  for (const aclError code :
       {acltdtDestroyDataItem(nullptr), acltdtGetDimsFromItem(nullptr, nullptr, 0),
        acltdtGetSliceInfoFromItem(nullptr, &size, &size),
        acltdtGetSliceInfoFromItem(item, nullptr, &size),
        acltdtGetSliceInfoFromItem(item, &size, nullptr), acltdtDestroyDataset(nullptr),
        acltdtAddDataItem(nullptr, item), acltdtAddDataItem(dataset, nullptr),
        acltdtSendTensor(nullptr, dataset, 0), acltdtSendTensor(channel, nullptr, 0),
        acltdtReceiveTensor(nullptr, dataset, 0), acltdtReceiveTensor(channel, nullptr, 0),
        acltdtQueryChannelSize(nullptr, &size), acltdtQueryChannelSize(channel, nullptr),
        acltdtCleanChannel(nullptr), acltdtStopChannel(nullptr), acltdtDestroyChannel(nullptr)}) {
    CHECK(code == invalid);
  }
  CHECK(acltdtGetTensorTypeFromItem(nullptr) == -1);
  CHECK(acltdtGetDataTypeFromItem(nullptr) == -1);
  CHECK(acltdtGetDataAddrFromItem(nullptr) == nullptr);
  CHECK(acltdtGetDataSizeFromItem(nullptr) == 0);
  CHECK(acltdtGetDimNumFromItem(nullptr) == 0);
  CHECK(acltdtGetDataItem(nullptr, 0) == nullptr);
  CHECK(acltdtGetDatasetSize(nullptr) == 0);
  CHECK(acltdtGetDatasetName(nullptr) == nullptr);
  CHECK(acltdtCreateChannel(0, nullptr) == nullptr);
  CHECK(acltdtCreateChannelWithCapacity(0, nullptr, 2) == nullptr);
  CHECK(last_error_says("the name is null"));
}

TEST_CASE("an item copies its dims and borrows its data") {
  std::vector<std::int64_t> dims(129, 3);
  int data = 0;
  const auto make = [&](acltdtTensorType kind, const std::int64_t* from, std::size_t rank) {
    return acltdtCreateDataItem(kind, from, rank, ACL_INT32, &data, 5);
  };
  CHECK(make(ACL_TENSOR_DATA_TENSOR, dims.data(), 129) == nullptr);
  CHECK(make(ACL_TENSOR_DATA_TENSOR, dims.data(), 0) == nullptr);
  CHECK(make(ACL_TENSOR_DATA_TENSOR, nullptr, 1) == nullptr);
  CHECK(make(ACL_TENSOR_DATA_ABNORMAL, dims.data(), 1) == nullptr);

  const Own item(make(ACL_TENSOR_DATA_TENSOR, dims.data(), 128));
  std::ranges::fill(dims, 0);
  CHECK(acltdtGetDataAddrFromItem(item) == &data);
  CHECK(acltdtGetDataSizeFromItem(item) == 5);
  CHECK(acltdtGetDimsFromItem(item, dims.data(), 127) == invalid);
  CHECK(acltdtGetDimsFromItem(item, nullptr, 128) == invalid);
  CHECK(acltdtGetDimsFromItem(item, dims.data(), 129) == ACL_SUCCESS);
  CHECK(std::ranges::count(dims, 3) == 128);
  std::size_t count = 1;
  std::size_t id = 1;
  CHECK(acltdtGetSliceInfoFromItem(item, &count, &id) == ACL_SUCCESS);
  CHECK(count + id == 0);

  const Own marker(make(ACL_TENSOR_DATA_END_OF_SEQUENCE, nullptr, 0));
  CHECK(acltdtGetDataTypeFromItem(marker) == ACL_DT_UNDEFINED);
  CHECK(bytes_in(marker).data() == nullptr);
  CHECK(bytes_in(marker).empty());
  CHECK(acltdtGetDimsFromItem(marker, nullptr, 0) == ACL_SUCCESS);
  CHECK(acltdtGetDimsFromItem(marker, dims.data(), 0) == invalid);
}

TEST_CASE("a dataset arrives as it was sent, whatever its items say") {
  const auto channel = open_channel(unique_name(), 4);
  Buffer bytes = pattern(mib + 1, 1);
  const std::array<std::int64_t, 3> dims{2, -1, 0};
  std::vector<Own<acltdtDataItem>> items;
  const auto add = [&](std::size_t rank, aclDataType dtype, std::size_t size) {
    items.emplace_back(acltdtCreateDataItem(ACL_TENSOR_DATA_TENSOR,
                                            rank != 0 ? dims.data() : nullptr, rank, dtype,
                                            bytes.data(), size));
  };
  add(0, ACL_STRING, 5);
  add(2, static_cast<aclDataType>(999), bytes.size());
  add(3, ACL_FLOAT, 0);
  items.emplace_back(make_marker(ACL_TENSOR_DATA_END_OF_SEQUENCE));
  const Own sent(acltdtCreateDataset());
  for (const auto& item : items) REQUIRE(acltdtAddDataItem(sent, item) == ACL_SUCCESS);
  REQUIRE(acltdtSendTensor(channel, sent, 0) == ACL_SUCCESS);
  CHECK(acltdtReceiveTensor(channel, sent, 0) == invalid);

  // Twice, as what was received can be sent on.
  const Own got(acltdtCreateDataset());
  REQUIRE(acltdtReceiveTensor(channel, got, 0) == ACL_SUCCESS);
  REQUIRE(acltdtSendTensor(channel, got, 0) == ACL_SUCCESS);
  REQUIRE(acltdtReceiveTensor(channel, got, 0) == ACL_SUCCESS);
  CHECK(acltdtReceiveTensor(channel, got, 0) == ACL_ERROR_RT_QUEUE_EMPTY);
  REQUIRE(acltdtGetDatasetSize(got) == items.size());
  for (std::size_t index = 0; index < items.size(); ++index) {
    const acltdtDataItem* const item = acltdtGetDataItem(got, index);
    CHECK(acltdtGetTensorTypeFromItem(item) == acltdtGetTensorTypeFromItem(items[index]));
    CHECK(acltdtGetDataTypeFromItem(item) == acltdtGetDataTypeFromItem(items[index]));
    CHECK(acltdtGetDimNumFromItem(item) == acltdtGetDimNumFromItem(items[index]));
    CHECK(same(bytes_in(item), bytes_in(items[index])));
    CHECK(reinterpret_cast<std::uintptr_t>(bytes_in(item).data()) % 64 == 0);
    auto their_dims = dims;
    std::fill_n(their_dims.begin(), acltdtGetDimNumFromItem(item), 7);
    acltdtGetDimsFromItem(item, their_dims.data(), 3);
    CHECK(their_dims == dims);
  }
  CHECK(acltdtGetDataItem(got, items.size()) == nullptr);
  CHECK(std::string(acltdtGetDatasetName(got)).empty());
  CHECK(acltdtAddDataItem(got, items[0]) == ACL_ERROR_FEATURE_UNSUPPORTED);
  CHECK(acltdtDestroyDataItem(acltdtGetDataItem(got, 0)) == invalid);
  items.clear();  // Before the dataset that they were added to.

  REQUIRE(acltdtSendTensor(channel, Own(acltdtCreateDataset()), 0) == ACL_SUCCESS);
  REQUIRE(acltdtReceiveTensor(channel, got, 0) == ACL_SUCCESS);
  CHECK(acltdtGetDatasetSize(got) == 0);
}

TEST_CASE("an item that cannot be sent is refused, and nothing is") {
  const auto channel = open_channel(unique_name(), 2);
  for (const auto kind :
       {ACL_TENSOR_DATA_UNDEFINED, ACL_TENSOR_DATA_SLICE_TENSOR, ACL_TENSOR_DATA_END_TENSOR}) {
    CHECK(send_item(channel, Own(make_marker(kind)), 0) == invalid);
  }
  int data = 0;
  const auto send = [&](void* address, std::size_t size) {
    return send_item(
        channel,
        Own(acltdtCreateDataItem(ACL_TENSOR_DATA_TENSOR, nullptr, 0, ACL_INT8, address, size)), 0);
  };
  CHECK(send(nullptr, 1) == invalid);
  CHECK(send(&data, ~std::size_t{0}) == invalid);
  CHECK(send(std::bit_cast<void*>(std::uintptr_t{64}), 8) == invalid);
  CHECK(last_error_says("not in host memory"));
  CHECK(send_seed(channel, 1, -2) == invalid);
  CHECK(acltdtReceiveTensor(channel, Own(acltdtCreateDataset()), 0) == ACL_ERROR_RT_QUEUE_EMPTY);
}
