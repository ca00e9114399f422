#include <future>
#include <thread>

#include <ringfeed/drain.hpp>

#include "cpu_pin.hpp"
#include "drain_loop.hpp"
#include "fail.hpp"
#include "system.hpp"

namespace ringfeed {
namespace {

constexpr std::size_t max_queue = 1024;

const DrainOptions& checked(const DrainOptions& options, const Device* device) {
  using detail::fail;
  if (device == nullptr) fail(Errc::invalid_argument, "a drain needs a device; see open_device()");
  if (options.prefetch < 1 || options.prefetch > max_queue || options.in_flight < 1 ||
      options.in_flight > max_queue) {
    fail(Errc::invalid_argument, "prefetch is {} and in_flight is {}; make each 1 to {}",
         options.prefetch, options.in_flight, max_queue);
  }
  if (options.chunk < 4 * detail::kib) {
    fail(Errc::invalid_argument, "chunk is {} bytes; make it 4096 or more", options.chunk);
  }
  if (options.cpu && !options.pin) {
    fail(Errc::invalid_argument, "a cpu is given, but pin is false; drop one of them");
  }
  return options;
}

}  // namespace

class Drain::State : boost::noncopyable {
 public:
  State(std::string_view name, std::shared_ptr<Device> target, const ReceiverOptions& channel,
        const DrainOptions& options)
      : device(std::move(target)),
        handoff(checked(options, device.get()).prefetch),
        reader(name, channel) {
    std::promise<void> started;
    std::future<void> start = started.get_future();
    thread_ = std::jthread(
        [this, options, promise = std::move(started)]() mutable { run(options, promise); });
    start.get();
  }
  ~State() {
    handoff.close();
    reader.set_interrupted(true);
    thread_.join();
    if (reader.stats().datasets != delivered) reader.note_undelivered();
  }

  detail::Origin origin;
  std::shared_ptr<Device> device;
  detail::Handoff handoff;
  detail::DatasetReader reader;
  std::optional<int> cpu;
  std::uint64_t delivered = 0;

 private:
  void run(const DrainOptions& options, std::promise<void>& started) noexcept {
    bool running = false;
    try {
      detail::enter_own_thread("ringfeed-drain");
      std::optional<detail::CpuPin> pin;
      if (options.pin) cpu = pin.emplace(options.cpu, device->nearby_cpus()).cpu();
      detail::DrainLoop loop(reader, handoff, device, options);
      reader.describe_drain(device->name(), cpu);
      running = true;
      started.set_value();
      loop.run();
    } catch (...) {
      reader.note_undelivered();
      reader.close();  // The senders must not wait for a drain that has gone.
      if (running) {
        handoff.fail(std::current_exception());
      } else {
        started.set_exception(std::current_exception());
      }
    }
  }

  std::jthread thread_;  // Last, so that a failed start joins it before the rest goes.
};

void Drain::Close::operator()(State* state) const noexcept {
  // A forked child has no such thread to join, and that thread's data may be half changed.
  if (!state->origin.inherited()) delete state;
}

Drain::Drain(std::string_view name, std::shared_ptr<Device> device, const ReceiverOptions& channel,
             const DrainOptions& options)
    : state_(new State(name, std::move(device), channel, options)) {}
Drain::Drain(Drain&& other) noexcept = default;
Drain& Drain::operator=(Drain&& other) noexcept = default;
Drain::~Drain() = default;

const std::string& Drain::handle() const noexcept { return state_->reader.handle(); }

Status Drain::receive(DeviceDataset& dataset, Timeout timeout) {
  state_->origin.require("drain");
  dataset.clear();
  detail::Deadline deadline(timeout);
  const Status status = state_->handoff.receive(dataset, deadline);
  if (status == Status::ok) ++state_->delivered;
  return status;
}

int Drain::fileno() {
  state_->origin.require("drain");
  return state_->handoff.fileno();
}

void Drain::stop() noexcept { state_->reader.stop(); }
Device& Drain::device() const noexcept { return *state_->device; }
std::optional<int> Drain::cpu() const noexcept { return state_->cpu; }

DrainStats Drain::stats() const noexcept {
  const detail::DeviceTotals totals = state_->reader.device_totals();
  return {state_->reader.stats(), totals.bytes, totals.copies, totals.refused_pins};
}

std::vector<Drain> broadcast(std::string_view name,
                             const std::vector<std::shared_ptr<Device>>& devices,
                             ReceiverOptions channel, const DrainOptions& options) {
  if (devices.empty() || devices.size() > detail::max_receivers) {
    detail::fail(Errc::invalid_argument, "a broadcast has {} devices; give it 1 to {}",
                 devices.size(), detail::max_receivers);
  }
  channel.receivers = std::max(channel.receivers, static_cast<std::uint32_t>(devices.size()));
  std::vector<Drain> drains;
  drains.reserve(devices.size());
  for (const std::shared_ptr<Device>& device : devices) {
    drains.emplace_back(drains.empty() ? name : drains.front().handle(), device, channel, options);
  }
  return drains;
}

}  // namespace ringfeed
