#include <ringfeed/pump.hpp>

#include "fail.hpp"
#include "pump_channels.hpp"
#include "scope_exit.hpp"
#include "text.hpp"

namespace ringfeed {

std::string device_channel(std::string_view name, std::uint32_t device) {
  return detail::format("{}.{}", name, device);
}

struct Pump::State {
  State(std::string_view channel, const std::vector<std::uint32_t>& devices,
        const SenderOptions& options)
      : name(channel), own(channel, devices, options) {}

  detail::PumpChannels& choose_channels() {
    if (!chosen) borrowed = detail::find_registered(name);
    if (borrowed && borrowed->devices() != own.devices()) {
      detail::fail(Errc::invalid_argument,
                   "{} is registered with other devices than this pump's; give both the same",
                   detail::quote(name));
    }
    chosen = true;
    return borrowed ? *borrowed : own;
  }

  void check() const {
    if (cancelled.load()) detail::fail(Errc::stopped, "the pump was cancelled");
  }

  std::string name;
  detail::PumpChannels own;  // Never opened if there are some to borrow.
  std::shared_ptr<detail::PumpChannels> borrowed;
  bool chosen = false;
  std::atomic<bool> cancelled{false};
};

Pump::Pump(std::string_view name, const std::vector<std::uint32_t>& devices,
           const SenderOptions& options)
    : state_(std::make_unique<State>(name, devices, options)) {}
Pump::Pump(Pump&& other) noexcept = default;
Pump& Pump::operator=(Pump&& other) noexcept = default;
Pump::~Pump() = default;

Status Pump::run(PumpSource& source, std::int64_t count) {
  if (count < 0) {
    detail::fail(Errc::invalid_argument, "count is {}; make it positive, or 0 for all", count);
  }
  const detail::PumpChannels::Check check = [&] { state_->check(); };
  check();
  detail::PumpChannels& channels = state_->choose_channels();
  channels.begin_run();
  const detail::ScopeExit end([&] { channels.end_run(); });

  const PumpSource::Send send = [&](const auto& element) { channels.send(element, check); };
  // cancel() has closed the channels, or they are for their registrant to end.
  const auto abort = [&](const char* reason) {
    if (!state_->cancelled.load()) channels.abort(reason);
  };
  try {
    channels.open(check);
    for (std::int64_t sent = 0; count == 0 || sent < count; ++sent) {
      check();
      channels.require_open();
      if (!source.next_(send)) {
        channels.finish(check);
        return Status::end;
      }
    }
    return Status::ok;
  } catch (const std::exception& error) {
    abort(error.what());
    throw;
  } catch (...) {
    abort("the pump's source threw something that is no std::exception");
    throw;
  }
}

void Pump::cancel() noexcept {
  state_->cancelled.store(true);
  state_->own.close("the pump was cancelled");
}

}  // namespace ringfeed
