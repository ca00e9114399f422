#pragma once

#include <thread>

#include <ringfeed/drain.hpp>

#include "channel/channels.hpp"

namespace test {

inline DeviceDataset receive(Drain& drain) {
  DeviceDataset dataset;
  expect(drain.receive(dataset, patience) == Status::ok, "a dataset arrives");
  return dataset;
}

inline Status status_of(Drain& drain, Timeout timeout = patience) {
  DeviceDataset dataset;
  return drain.receive(dataset, timeout);
}

inline Buffer read_back(const DeviceTensor& tensor) {
  Buffer bytes(tensor.size_bytes());
  tensor.read(bytes);
  return bytes;
}

inline bool got(Drain& drain, std::size_t size, std::uint64_t seed) {
  return is_pattern(read_back(receive(drain)[0]), size, seed);
}

}  // namespace test
