#include <ringfeed/device_subscriber.hpp>

#include "device_destination.hpp"
#include "fail.hpp"
#include "stream_reader.hpp"

namespace ringfeed {

struct DeviceSubscriber::State {
  static constexpr DrainOptions options{.prefetch = 1};

  State(std::shared_ptr<Device> target, detail::Atomic64& copied)
      : device(std::move(target)),
        copier(*device, options),
        destination(device, copier, copied, options) {}

  detail::Origin origin;
  std::shared_ptr<Device> device;
  detail::Copier copier;
  detail::DeviceDestination destination;
};

// A forked child must not call the parent's driver.
void DeviceSubscriber::Close::operator()(State* state) const noexcept {
  if (!state->origin.inherited()) delete state;
}

DeviceSubscriber::DeviceSubscriber(std::string_view name, std::shared_ptr<Device> device,
                                   const SubscriberOptions& options)
    : SubscriberBase(name, options) {
  if (!device) detail::fail(Errc::invalid_argument, "the device is null; use open_device()");
  state_.reset(new State(std::move(device), reader_->copied_bytes()));
}

DeviceSubscriber::DeviceSubscriber(DeviceSubscriber&& other) noexcept = default;
DeviceSubscriber& DeviceSubscriber::operator=(DeviceSubscriber&& other) noexcept = default;
DeviceSubscriber::~DeviceSubscriber() = default;

Status DeviceSubscriber::latest(DeviceDataset& frame, Timeout timeout) {
  return take(true, frame, timeout);
}

Status DeviceSubscriber::receive(DeviceDataset& frame, Timeout timeout) {
  return take(false, frame, timeout);
}

Status DeviceSubscriber::take(bool newest, DeviceDataset& frame, Timeout timeout) {
  state_->origin.require("subscriber");
  try {
    // A call that failed may have left copies under way, and they hold its frame.
    state_->copier.wait_for_all();
    const Status status = reader_->take(newest, state_->destination.into(frame), timeout);
    state_->copier.wait_for_all();
    return status;
  } catch (...) {
    frame.clear();
    throw;
  }
}

std::uint64_t DeviceSubscriber::device_bytes() const noexcept {
  return state_->copier.totals().bytes;
}

}  // namespace ringfeed
