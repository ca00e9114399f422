// What one span adds to the cheapest dataset, sent and received on one thread. The ratio is 1 if it
// is free. Set RINGFEED_TRACE to see the cost of recording it.
#include "trace.hpp"

#include <ringfeed/receiver.hpp>
#include <ringfeed/sender.hpp>

#include "harness.hpp"

namespace bench {
namespace {

template <bool with_span>
double round_trip_rate() {
  namespace trace = ringfeed::detail::trace;
  const Work work{64, 10'000, trace::enabled ? 20'000U : 1'000'000U};
  ringfeed::Receiver receiver("", {.senders = 1});
  ringfeed::Sender sender(receiver.handle());
  const std::vector<std::uint8_t> values(work.size);
  ringfeed::Dataset dataset;
  return rate_of(work, [&](std::size_t /*number*/) {
    const auto start = with_span ? trace::begin() : std::chrono::nanoseconds::zero();
    sender.send({ringfeed::TensorView(values)});
    if (receiver.receive(dataset) != ringfeed::Status::ok) require(false, "the stream ended early");
    if (with_span) trace::end("round trip", start);
  });
}

void trace_span(benchmark::State& state) {
  compare(state, {{"with", round_trip_rate<true>}, {"without", round_trip_rate<false>}});
}

BENCHMARK(trace_span)->Apply(in_rounds);

}  // namespace
}  // namespace bench
