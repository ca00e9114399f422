#include <ringfeed/device_tensor.hpp>

#include "bytes.hpp"
#include "fail.hpp"

namespace ringfeed {

void DeviceTensor::read(std::span<std::byte> destination) const {
  if (destination.size() != size_) {
    detail::fail(Errc::invalid_argument, "the tensor has {} bytes, not {}; use size_bytes()", size_,
                 destination.size());
  }
  if (!on_device()) {
    detail::copy_bytes(destination.data(), {buffer_.bytes() + offset_, size_});
  } else if (size_ != 0) {
    device_->read(buffer(), offset_, destination);
  }
}

}  // namespace ringfeed
