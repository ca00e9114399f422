#include "limits.hpp"

#include <atomic>

#include "parties.hpp"
#include "payload.hpp"

namespace bench {

Reading cache_line_round_trip(const Trial& trial) {
  enum class Turn { ours, theirs, over };
  const Shared<std::atomic<Turn>> shared;
  std::atomic<Turn>& turn = *shared;
  const Parties other(1, [&](Parties& /*all*/, std::size_t /*number*/) {
    for (Turn seen = Turn::ours; seen != Turn::over; seen = turn.load(std::memory_order_relaxed)) {
      if (seen == Turn::theirs) turn.store(Turn::ours, std::memory_order_relaxed);
    }
  });
  const double rate = warm_rate(trial, [&] {
    turn.store(Turn::theirs, std::memory_order_relaxed);
    while (turn.load(std::memory_order_relaxed) != Turn::ours) {
    }
  });
  turn = Turn::over;
  return {{"round_trip_ns", 1e9 / rate}};
}

Reading memcpy_rate(const Trial& trial) {
  const Payloads payloads(trial);
  Payloads::Stream stream(payloads, 0);
  const SharedMemory destination(trial.size);
  return {{"rate", warm_rate(trial, [&] {
             std::memcpy(destination.bytes().data(), stream.next().data(), trial.size);
             asm volatile("" : : : "memory");  // Or only the last copy need be made.
           })}};
}

}  // namespace bench
