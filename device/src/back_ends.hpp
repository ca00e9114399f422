#pragma once

#include <memory>

#include <ringfeed/device.hpp>

namespace ringfeed::detail {

inline constexpr DLPackDevice dlpack_host{1, 0};
inline constexpr std::int32_t dlpack_cuda = 2;
inline constexpr std::int32_t dlpack_opencl = 4;

std::shared_ptr<Device> open_host_device();

/// These throw Errc::no_device, saying why.
int count_cuda_devices();
std::shared_ptr<Device> open_cuda_device(int ordinal);

struct OpenClCount {
  int others = 0;  // These have the first ordinals.
  int cpus = 0;
};
OpenClCount count_opencl_devices();
std::shared_ptr<Device> open_opencl_device(int ordinal);

}  // namespace ringfeed::detail
