#pragma once

#include <vector>

#include "fork.hpp"
#include "opencl_api.hpp"

namespace ringfeed::detail::opencl {

/// libOpenCL.so.1, and the devices of all its platforms.
struct Runtime {
  struct Found {
    Platform platform;
    DeviceId id;
    bool is_cpu;
  };

  Origin origin;  // A forked child must never call it.
  Api api{};
  std::vector<Found> devices;  // CPUs last.
};

/// Loads it, the first time. Throws Errc::no_device, saying why.
const Runtime& runtime();

}  // namespace ringfeed::detail::opencl
