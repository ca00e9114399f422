// The drain beside its back end's own copy, on the best device present, in bytes a second. Neither
// side's source is rewritten between copies, so this is the cost of moving data and not of making
// it.
#include <ringfeed/drain.hpp>
#include <ringfeed/sender.hpp>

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

void drain_MiB(benchmark::State& state) {
  static const auto device = ringfeed::open_device("auto");
  const std::size_t size = static_cast<std::size_t>(state.range(0)) * mib;
  const Work work{size, 4 * buffers, (device->name() == "host" ? 2048 : 16'384) * mib / size};
  const auto bytes = static_cast<double>(size);
  state.SetLabel(device->name());
  compare(state, {{"ringfeed", [&] { return bytes * drain_rate(device, work); }},
                  {"bare copy", [&] { return bytes * bare_copy_rate(*device, work); }}});
}

BENCHMARK(drain_MiB)->Arg(4)->Arg(32)->Apply(in_rounds);

}  // namespace
}  // namespace bench
