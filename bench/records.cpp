// Small messages between two processes, in messages a second.
#include <unistd.h>

#include <boost/interprocess/ipc/message_queue.hpp>
#include <ringfeed/ring.hpp>

#include "bare_ring.hpp"
#include "channel_rate.hpp"

namespace bench {
namespace {

using namespace std::chrono_literals;
namespace ipc = boost::interprocess;
namespace ring = ringfeed::ring;

constexpr std::size_t record_size = 64;
constexpr std::size_t lane_slots = 4096;  // As many as a lane has.
constexpr Work fast_work{record_size, 50'000, 5'000'000};
constexpr Work slow_work{record_size, 20'000, 400'000};

double ring_rate() {
  ring::Reader reader("", {.senders = 1});
  const Peer sender([&] {
    ring::Writer writer(reader.handle());
    send_all(fast_work, [&](auto bytes) { static_cast<void>(writer.write(bytes)); });
  });
  require(reader.peek()->kind == ring::Entry::Kind::joined, "no sender joined");
  reader.pop();
  return receiving_rate(fast_work, [&] {
    const std::uint64_t sum = sum_words(reader.peek()->bytes);
    reader.pop();
    return sum;
  });
}

double message_queue_rate() {
  const std::string name = "ringfeed-bench-" + std::to_string(getpid());
  ipc::message_queue queue(ipc::create_only, name.c_str(), lane_slots, record_size,
                           ipc::permissions(0600));
  ipc::message_queue::remove(name.c_str());
  const Peer sender(
      [&] { send_all(slow_work, [&](auto bytes) { queue.send(bytes.data(), bytes.size(), 0); }); });
  std::array<std::byte, record_size> record{};
  return receiving_rate(slow_work, [&] {
    std::size_t size = 0;
    unsigned priority = 0;
    queue.receive(record.data(), record.size(), size, priority);
    return sum_words({record.data(), size});
  });
}

double bare_ring_rate() { return BareRing(record_size, lane_slots, 2us).rate(fast_work); }

void ring_64B(benchmark::State& state) {
  compare(
      state,
      {{"ringfeed", ring_rate}, {"message_queue", message_queue_rate}, {"bare", bare_ring_rate}});
}

void channel_64B(benchmark::State& state) {
  compare(state, {{"ringfeed",
                   [] {
                     return channel_rate({record_size, 50'000, 2'000'000});
                   }},
                  {"message_queue", message_queue_rate}});
}

BENCHMARK(ring_64B)->Apply(in_rounds);
BENCHMARK(channel_64B)->Apply(in_rounds);

}  // namespace
}  // namespace bench
