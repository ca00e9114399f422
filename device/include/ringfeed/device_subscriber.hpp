// A subscriber whose frames go to a device. Only those that it is asked for are copied there.
//
//     DeviceSubscriber camera("front", open_device("cuda:0"));
//     if (DeviceDataset frame; camera.latest(frame) == Status::ok) use(frame["image"].data());
#pragma once

#include <memory>
#include <string_view>

#include <ringfeed/device_tensor.hpp>
#include <ringfeed/stream.hpp>

namespace ringfeed {

/// As a Subscriber. It prefetches nothing, and holds a frame only while it copies it.
class DeviceSubscriber : public detail::SubscriberBase {
 public:
  /// Joins the stream `name`.
  DeviceSubscriber(std::string_view name, std::shared_ptr<Device> device,
                   const SubscriberOptions& options = {});
  DeviceSubscriber(DeviceSubscriber&& other) noexcept;
  DeviceSubscriber& operator=(DeviceSubscriber&& other) noexcept;
  ~DeviceSubscriber();

  /// As Subscriber::latest(). The copies have finished by the time it returns.
  [[nodiscard]] Status latest(DeviceDataset& frame, Timeout timeout = forever);
  /// As Subscriber::receive().
  [[nodiscard]] Status receive(DeviceDataset& frame, Timeout timeout = forever);

  /// The bytes that have been copied to the device.
  std::uint64_t device_bytes() const noexcept;

 private:
  struct State;
  struct Close {
    void operator()(State* state) const noexcept;
  };
  Status take(bool newest, DeviceDataset& frame, Timeout timeout);

  std::unique_ptr<State, Close> state_;
};

}  // namespace ringfeed
