// Large tensors between two processes, copied in and read in place, in bytes a second.
#include "bare_ring.hpp"
#include "channel_rate.hpp"

namespace bench {
namespace {

void tensors_MiB(benchmark::State& state) {
  const std::size_t size = static_cast<std::size_t>(state.range(0)) * mib;
  const Work work{size, std::max<std::size_t>(64 * mib / size, 8), 2048 * mib / size};
  const auto bytes = static_cast<double>(size);
  // Two slots stay in the cache best, and four ride out a stall best.
  const auto bare = [&](std::size_t slots) {
    return [&, slots] { return bytes * BareRing(size, slots, {}).rate(work); };
  };
  compare(state, {{"ringfeed", [&] { return bytes * channel_rate(work); }},
                  {"bare, 2 slots", bare(2)},
                  {"bare, 4 slots", bare(4)}});
}

BENCHMARK(tensors_MiB)->Arg(1)->Arg(32)->Apply(in_rounds);

}  // namespace
}  // namespace bench
