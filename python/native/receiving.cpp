#include "receiving.hpp"

#include "fail.hpp"

namespace ringfeed::python {

Receiving::Receiving(std::string_view name, const ReceiverOptions& options,
                     std::optional<std::string_view> device, const DrainOptions& drain_options) {
  if (device) {
    drain_.emplace(name, open_device(*device), options, drain_options);
  } else {
    host_.emplace(name, options);
  }
}

Status Receiving::receive(detail::LaneChoice lane, Timeout timeout) {
  if (lane) on_host("receiving from one lane");
  if (host_) return host_->receive(lane, dataset, timeout);
  if (!put_back_) return drain_->receive(device_dataset, timeout);
  device_dataset = *std::exchange(put_back_, std::nullopt);
  return Status::ok;
}

void Receiving::put_back() {
  if (host_) return host_->put_back(std::move(dataset));
  put_back_ = std::move(device_dataset);
}

detail::HostReceiver& Receiving::on_host(const char* call) {
  if (!host_) {
    detail::fail(Errc::invalid_argument,
                 "{} does not work through a drain; make the Receiver with device=None", call);
  }
  return *host_;
}

}  // namespace ringfeed::python
