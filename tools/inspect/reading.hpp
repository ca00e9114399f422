// A channel at one moment. Its parties go on meanwhile, and none of what they wrote is trusted.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "discovery.hpp"

namespace ringfeed::tools {

enum class State { vacant, alive, stopped, finished, left, aborted, closed, dead, corrupt };

const char* name_of(State state);

struct PartyReading {
  State state = State::vacant;
  bool present = false;  // It holds its lock.
  pid_t pid = 0;         // As this process knows it, if /proc tells. Otherwise as it knows itself.
  std::string command;
  double waited = 0;  // In seconds, as are all times here. It includes the wait under way.
  std::optional<double> waiting_for;
};

struct SeatReading {
  PartyReading receiver;
  std::uint64_t datasets = 0;
  std::uint64_t bytes = 0;
  std::uint64_t copied_bytes = 0;
  std::uint64_t device_bytes = 0;
  std::uint64_t refused_pins = 0;
  std::string device;  // Empty without a drain.
  std::optional<std::uint64_t> drain_cpu;
};

struct LaneReading {
  std::uint32_t index = 0;
  PartyReading sender;
  std::string reason;  // Why it is aborted or corrupt.
  std::uint64_t datasets = 0;
  std::uint64_t bytes = 0;
  std::optional<double> reserved_for;

  // Entries, as the slowest receiver sees them.
  std::uint64_t head = 0;
  std::uint64_t tail = 0;
  std::size_t waiting_datasets = 0;
  std::size_t waiting_bytes = 0;
  std::size_t takeable_records = 0;  // Those before any end of the epoch, slices included.
  bool epoch_finished = false;
  bool slicing = false;
  double fill = 0;  // Of whichever limit is nearest.

  std::size_t kept_bytes = 0;
  std::size_t latest_block_bytes = 0;  // Of the last entry that had blocks.
  bool lends_no_more = false;          // One more such entry would be over a receiver's share.
};

struct Reading {
  Nanoseconds time{};
  bool stopped = false;
  std::size_t memory_bytes = 0;
  std::vector<SeatReading> seats;
  std::vector<LaneReading> lanes;  // Those that have had a sender.
};

Reading read_channel(const Channel& channel);

LaneReading read_lane(const Channel& channel, std::uint32_t index,
                      std::span<const SeatReading> seats);
/// `present` says whether anyone holds `lock_byte`. The state is vacant, alive or stopped.
PartyReading read_party(const Channel& channel, const Party& party, std::size_t lock_byte,
                        bool present);
/// The time since a CLOCK_MONOTONIC stamp, or nothing for zero.
std::optional<double> age_of(std::uint64_t stamp);

}  // namespace ringfeed::tools
