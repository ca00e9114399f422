#include "devices.hpp"

#include <unistd.h>

#include <ringfeed/drain.hpp>
#include <ringfeed/outfeed.hpp>

#include "parties.hpp"

namespace bench {
namespace {

constexpr std::size_t buffers = 4;

auto allocate_on(ringfeed::Device& device, std::size_t size) {
  const auto free = [&device](void* buffer) { device.free(buffer); };
  return std::unique_ptr<void, decltype(free)>(device.allocate(size), free);
}

auto device_ones(ringfeed::Device& device, std::size_t size) {
  auto buffer = allocate_on(device, size);
  const std::vector ones(size, std::byte{1});
  device.make_queue(1)->start(buffer.get(), 0, ones);  // Destroying the queue waits.
  return buffer;
}

}  // namespace

Reading drain(const std::string& device_name, const Trial& trial) {
  ringfeed::Drain drain("", ringfeed::open_device(device_name),
                        {.senders = 1, .depth = buffers - 1}, {.prefetch = buffers - 1});
  const Shared<std::atomic<bool>> enough;
  const Parties sender(1, [&](Parties& /*all*/, std::size_t /*number*/) {
    ringfeed::Sender tx(drain.handle());
    for (std::uint64_t number = 0; !*enough; ++number) {
      auto batch =
          tx.reserve({{ringfeed::DType::uint64, {static_cast<std::int64_t>(trial.size / 8)}}});
      batch[0].as<std::uint64_t>().back() = number;
      batch.commit();
    }
    tx.finish();
    _exit(0);  // The device's library has lost its threads, and could hang as it cleans up.
  });

  ringfeed::DeviceDataset dataset;
  const auto step = [&] {
    require(drain.receive(dataset) == ringfeed::Status::ok, "the stream ended early");
  };
  repeat(warm_up, 4 * buffers, step);
  const double rate = repeat(trial.duration, 8 * buffers, step);
  require(dataset[0].to_vector<std::uint64_t>().back() == dataset.sequence(),
          "wrong bytes arrived");
  require(drain.stats().refused_pins == 0, "the driver would not pin the blocks");
  *enough = true;
  while (drain.receive(dataset) == ringfeed::Status::ok) {
  }
  return {{"rate", rate}};
}

Reading bare_write(const std::string& device_name, const Trial& trial) {
  const auto device = ringfeed::open_device(device_name);
  const SharedMemory sources(buffers * trial.size);
  const bool registered = device->register_host(sources.bytes(), false);
  require(registered || !device->needs_pinning(), "the driver would not pin the source");
  const auto destinations = allocate_on(*device, buffers * trial.size);
  std::size_t number = 0;
  const double rate = warm_rate(trial, [&, queue = device->make_queue(buffers)] {
    const std::size_t offset = number % buffers * trial.size;
    if (number++ >= buffers) queue->finish_oldest(true);
    queue->start(destinations.get(), offset, sources.bytes().subspan(offset, trial.size));
  });
  if (registered) device->unregister_host(sources.bytes());
  return {{"rate", rate}};
}

// The receiver only takes its lease, so it can share the thread.
Reading outfeed(const std::string& device_name, const Trial& trial) {
  const auto device = ringfeed::open_device(device_name);
  ringfeed::Receiver receiver("");
  ringfeed::Outfeed outfeed(receiver.handle(), device);
  const auto source = device_ones(*device, trial.size);
  const ringfeed::DeviceView tensor(ringfeed::DType::uint8, {static_cast<std::int64_t>(trial.size)},
                                    source.get());
  ringfeed::Dataset dataset;
  return {{"rate", warm_rate(trial, [&] {
             outfeed.send({tensor});
             require(receiver.receive(dataset) == ringfeed::Status::ok &&
                         dataset[0].bytes().back() == std::byte{1},
                     "wrong bytes arrived");
             dataset[0].bytes().back() = {};  // Its block will be used again.
           })}};
}

// Into two buffers in turn, as the outfeed's receiver holds one block while the next is filled.
Reading bare_read(const std::string& device_name, const Trial& trial) {
  const auto device = ringfeed::open_device(device_name);
  const auto source = device_ones(*device, trial.size);
  const SharedMemory destinations(2 * trial.size);
  const bool registered = device->register_host(destinations.bytes(), false);
  require(registered || !device->needs_pinning(), "the driver would not pin the destination");
  std::size_t number = 0;
  const double rate = warm_rate(trial, [&] {
    device->read(source.get(), 0,
                 destinations.bytes().subspan(number++ % 2 * trial.size, trial.size));
  });
  if (registered) device->unregister_host(destinations.bytes());
  return {{"rate", rate}};
}

}  // namespace bench
