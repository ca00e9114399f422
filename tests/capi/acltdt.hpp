#pragma once

#include <acl/acl_tdt.h>

#include <memory>

#include "support/testing.hpp"

namespace test {

struct Destroy {
  void operator()(acltdtDataItem* item) const { acltdtDestroyDataItem(item); }
  void operator()(acltdtDataset* dataset) const { acltdtDestroyDataset(dataset); }
  void operator()(acltdtChannelHandle* handle) const { acltdtDestroyChannel(handle); }
};

/// Owns one of the interface's objects, and passes as its pointer.
template <class T>
struct Own : std::unique_ptr<T, Destroy> {
  explicit Own(T* object) : std::unique_ptr<T, Destroy>(object) {
    expect(object != nullptr, ringfeed_acltdt_last_error());
  }
  operator T*() const { return this->get(); }
};

inline constexpr std::int32_t a_minute = 60'000;

inline Own<acltdtChannelHandle> open_channel(const std::string& name, std::size_t capacity) {
  return Own(acltdtCreateChannelWithCapacity(0, name.c_str(), capacity));
}

inline aclError send_item(acltdtChannelHandle* handle, acltdtDataItem* item, std::int32_t timeout) {
  const Own dataset(acltdtCreateDataset());
  acltdtAddDataItem(dataset, item);
  return acltdtSendTensor(handle, dataset, timeout);
}

/// One item whose only dim is `seed`, and whose bytes are pattern(size, seed).
inline aclError send_seed(acltdtChannelHandle* handle, std::int64_t seed,
                          std::int32_t timeout = a_minute, std::size_t size = 100) {
  Buffer bytes = pattern(size, static_cast<std::uint64_t>(seed));
  const Own item(
      acltdtCreateDataItem(ACL_TENSOR_DATA_TENSOR, &seed, 1, ACL_UINT8, bytes.data(), size));
  return send_item(handle, item, timeout);
}

inline std::span<const std::byte> bytes_in(const acltdtDataItem* item) {
  return {static_cast<const std::byte*>(acltdtGetDataAddrFromItem(item)),
          acltdtGetDataSizeFromItem(item)};
}

/// Throws unless its bytes are intact.
inline std::int64_t seed_in(const acltdtDataset* dataset) {
  const acltdtDataItem* const item = acltdtGetDataItem(dataset, 0);
  std::int64_t seed = -1;
  expect(acltdtGetDimsFromItem(item, &seed, 1) == ACL_SUCCESS &&
             is_pattern(bytes_in(item), bytes_in(item).size(), static_cast<std::uint64_t>(seed)),
         "a dataset is intact");
  return seed;
}

inline std::int64_t receive_seed(acltdtChannelHandle* handle, std::int32_t timeout = a_minute) {
  const Own dataset(acltdtCreateDataset());
  expect(acltdtReceiveTensor(handle, dataset, timeout) == ACL_SUCCESS, "a dataset arrives");
  return seed_in(dataset);
}

inline bool last_error_says(std::string_view words) {
  return std::string_view(ringfeed_acltdt_last_error()).find(words) != std::string_view::npos;
}

}  // namespace test
