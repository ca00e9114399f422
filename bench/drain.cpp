// The drain and the outfeed beside their back end's own copy, on each device present, in bytes a
// second. Neither side's source is rewritten between copies, so this is the cost of moving data and
// not of making it.
#include <ringfeed/drain.hpp>
#include <ringfeed/outfeed.hpp>

#include "harness.hpp"

namespace bench {
namespace {

constexpr std::size_t buffers = 4;

double drain_rate(const std::shared_ptr<ringfeed::Device>& device, const Work& work) {
  ringfeed::Drain drain("", device, {.senders = 1, .depth = buffers - 1},
                        {.prefetch = buffers - 1});
  const Peer peer([&] {
    ringfeed::Sender sender(drain.handle());
    for (std::uint64_t number = 0; number < work.total(); ++number) {
      auto batch =
          sender.reserve({{ringfeed::DType::uint64, {static_cast<std::int64_t>(work.size / 8)}}});
      batch[0].as<std::uint64_t>().back() = number;
      batch.commit();
    }
    sender.finish();
  });
  ringfeed::DeviceDataset dataset;
  const double rate = rate_of(work, [&](std::size_t /*number*/) {
    require(drain.receive(dataset) == ringfeed::Status::ok, "the stream ended early");
  });
  require(dataset[0].to_vector<std::uint64_t>().back() == work.total() - 1, "wrong bytes arrived");
  return rate;
}

double bare_copy_rate(ringfeed::Device& device, const Work& work) {
  const SharedMemory sources(buffers * work.size);
  const bool registered = device.register_host(sources.bytes(), false);
  void* const destinations = device.allocate(buffers * work.size);
  const double rate = rate_of(work, [&, queue = device.make_queue(buffers)](std::size_t number) {
    const std::size_t offset = number % buffers * work.size;
    if (number >= buffers) queue->finish_oldest(true);
    queue->start(destinations, offset, sources.bytes().subspan(offset, work.size));
  });
  device.free(destinations);
  if (registered) device.unregister_host(sources.bytes());
  return rate;
}

// The receiver only takes its lease, so it can share the thread.
double outfeed_rate(const std::shared_ptr<ringfeed::Device>& device, const Work& work,
                    const void* source) {
  ringfeed::Receiver receiver("");
  ringfeed::Outfeed outfeed(receiver.handle(), device);
  const ringfeed::DeviceView tensor(ringfeed::DType::uint8, {static_cast<std::int64_t>(work.size)},
                                    source);
  return rate_of(work, [&, dataset = ringfeed::Dataset()](std::size_t /*number*/) mutable {
    outfeed.send({tensor});
    require(receiver.receive(dataset) == ringfeed::Status::ok &&
                dataset[0].bytes().back() == std::byte{1},
            "wrong bytes arrived");
  });
}

// Into two buffers in turn, as the outfeed's receiver holds one block while the next is filled.
double bare_read_rate(ringfeed::Device& device, const Work& work, const void* source) {
  const SharedMemory destinations(2 * work.size);
  const bool registered = device.register_host(destinations.bytes(), false);
  const double rate = rate_of(work, [&](std::size_t number) {
    device.read(source, 0, destinations.bytes().subspan(number % 2 * work.size, work.size));
  });
  if (registered) device.unregister_host(destinations.bytes());
  return rate;
}

Work work_for(const benchmark::State& state, const std::string& device) {
  const std::size_t size = static_cast<std::size_t>(state.range(0)) * mib;
  return {size, 4 * buffers, (device.starts_with("cuda") ? 16'384 : 2048) * mib / size};
}

void compare_drain(benchmark::State& state, const std::string& name) {
  const auto device = ringfeed::open_device(name);
  const Work work = work_for(state, name);
  const auto bytes = static_cast<double>(work.size);
  compare(state, {{"ringfeed", [&] { return bytes * drain_rate(device, work); }},
                  {"bare copy", [&] { return bytes * bare_copy_rate(*device, work); }}});
}

void compare_outfeed(benchmark::State& state, const std::string& name) {
  const auto device = ringfeed::open_device(name);
  const Work work = work_for(state, name);
  const auto bytes = static_cast<double>(work.size);
  void* const source = device->allocate(work.size);
  const std::vector ones(work.size, std::byte{1});
  device->make_queue(1)->start(source, 0, ones);  // Destroying the queue waits.
  compare(state, {{"ringfeed", [&] { return bytes * outfeed_rate(device, work, source); }},
                  {"bare copy", [&] { return bytes * bare_read_rate(*device, work, source); }}});
  device->free(source);
}

[[maybe_unused]] const bool devices_registered = [] {
  for (const std::string& name : ringfeed::list_devices()) {
    for (const auto& [title, run] :
         {std::pair{"drain_MiB/", &compare_drain}, std::pair{"outfeed_MiB/", &compare_outfeed}}) {
      benchmark::RegisterBenchmark((title + name).c_str(), run, name)
          ->Arg(4)
          ->Arg(32)
          ->Apply(in_rounds);
    }
  }
  return true;
}();

}  // namespace
}  // namespace bench
