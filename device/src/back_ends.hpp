#pragma once

#include <memory>

#include <ringfeed/device.hpp>

namespace ringfeed::detail {

std::shared_ptr<Device> open_host_device();

/// These throw Errc::no_device, saying why.
int count_cuda_devices();
std::shared_ptr<Device> open_cuda_device(int ordinal);

}  // namespace ringfeed::detail
