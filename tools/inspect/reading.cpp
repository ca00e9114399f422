#include "reading.hpp"

#include <algorithm>
#include <climits>

namespace ringfeed::tools {
namespace {

constexpr std::size_t stat_block_bytes = 512;

// A pid in the segment may be of another namespace, but /proc tells who holds the lock. Where it
// does not, as in gVisor, the pid will do if that process has the segment open.
std::optional<pid_t> find_holder(const Channel& channel, pid_t own_pid, std::size_t lock_byte) {
  std::optional<pid_t> holder;
  for (const Opening& opening : channel.openings) {
    const bool holds = opening.holds(lock_byte);
    if (holds && opening.pid == own_pid) return own_pid;
    if (holds || (!holder && opening.pid == own_pid)) holder = opening.pid;
  }
  return holder;
}

SeatReading read_seat(const Channel& channel, const Header& header, std::uint32_t index,
                      bool present) {
  const Seat& seat = header.seats[index];
  const Deliveries& totals = seat.deliveries;
  const std::string_view device(totals.device_name.data(), totals.device_name.size());
  SeatReading reading{.receiver = read_party(channel, seat.party, open_seat_byte(index), present),
                      .datasets = totals.datasets,
                      .bytes = totals.payload_bytes,
                      .copied_bytes = totals.copied_bytes,
                      .device_bytes = totals.device_bytes,
                      .refused_pins = totals.refused_pins,
                      .device = std::string(device.substr(0, device.find('\0'))),
                      .drain_cpu = std::nullopt};
  if (totals.drain_cpu != 0) reading.drain_cpu = totals.drain_cpu - 1;
  const SeatFlags flags = header.flags();
  if (!present && (flags.taken >> index & 1U) != 0) {
    reading.receiver.state = (flags.closed >> index & 1U) != 0 ? State::closed : State::dead;
  }
  return reading;
}

}  // namespace

const char* name_of(State state) {
  constexpr std::array names{"vacant",  "alive",  "stopped", "finished", "left",
                             "aborted", "closed", "dead",    "corrupt"};
  return names[static_cast<std::size_t>(state)];
}

std::optional<double> age_of(std::uint64_t stamp) {
  if (stamp == 0) return std::nullopt;
  return std::max(seconds_of(now()) - static_cast<double>(stamp) / 1e9, 0.0);
}

PartyReading read_party(const Channel& channel, const Party& party, std::size_t lock_byte,
                        bool present) {
  PartyReading reading;
  reading.pid = party.pid <= INT_MAX ? static_cast<pid_t>(party.pid) : 0;
  reading.waited = static_cast<double>(party.waited_ns) / 1e9;
  if (!present) return reading;

  reading.present = true;
  reading.state = State::alive;
  reading.waiting_for = age_of(party.waiting_since_ns);
  reading.waited += reading.waiting_for.value_or(0);
  const std::optional<pid_t> holder = find_holder(channel, reading.pid, lock_byte);
  if (const std::optional<Process> process = holder ? find_process(*holder) : std::nullopt) {
    reading.pid = *holder;
    reading.command = process->command;
    if (process->stopped) reading.state = State::stopped;
  }
  return reading;
}

Reading read_channel(const Channel& channel) {
  const SegmentFile& file = channel.file;
  const Geometry& geometry = file.geometry();
  // A lock is tested before and after, so that a party which joins or leaves never looks dead.
  std::array<bool, max_seats> was_present{};
  for (std::uint32_t seat = 0; seat < geometry.seats; ++seat) {
    was_present[seat] = file.is_locked(open_seat_byte(seat));
  }
  Header header;
  file.read_header(header);

  Reading reading;
  reading.time = now();
  reading.stopped = header.flags().stopped != 0;
  reading.memory_bytes = static_cast<std::size_t>(file.status().st_blocks) * stat_block_bytes;
  for (std::uint32_t seat = 0; seat < geometry.seats; ++seat) {
    const bool present = was_present[seat] || file.is_locked(open_seat_byte(seat));
    reading.seats.push_back(read_seat(channel, header, seat, present));
  }
  for (std::uint32_t lane = 0; lane < geometry.lanes; ++lane) {
    if ((header.lanes_in_use[lane / 64] >> (lane % 64) & 1U) == 0) continue;
    reading.lanes.push_back(read_lane(channel, lane, reading.seats));
  }
  return reading;
}

}  // namespace ringfeed::tools
