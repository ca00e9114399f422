#pragma once

#include "device/fake_cuda/control.hpp"

namespace test {

struct FreshDriver {
  FreshDriver() { fake_cuda::reset(); }
  FreshDriver(const FreshDriver&) = delete;
  FreshDriver& operator=(const FreshDriver&) = delete;
  ~FreshDriver() { fake_cuda::reset(); }
};

}  // namespace test
