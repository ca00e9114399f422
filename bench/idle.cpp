// What a receiver costs while its senders have nothing to send, in per cent of one core.
#include <ctime>

#include <ringfeed/receiver.hpp>
#include <ringfeed/sender.hpp>

#include "harness.hpp"

namespace bench {
namespace {

void idle_senders(benchmark::State& state) {
  constexpr std::chrono::duration<double> period(0.5);
  ringfeed::Receiver receiver("");
  std::vector<ringfeed::Sender> senders;
  while (std::ssize(senders) < state.range(0)) senders.emplace_back(receiver.handle());
  ringfeed::Dataset dataset;
  require(receiver.receive(dataset, ringfeed::no_wait) == ringfeed::Status::empty,
          "it is not idle");

  const std::clock_t start = std::clock();
  while (state.KeepRunning()) {
    require(receiver.receive(dataset, period) == ringfeed::Status::empty, "it is not idle");
  }
  state.counters["% of a core"] =
      100.0 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC / period.count();
}

BENCHMARK(idle_senders)->Arg(1)->Arg(256)->Apply(in_rounds);

}  // namespace
}  // namespace bench
