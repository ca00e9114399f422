#include <set>

#include "patterns.hpp"
#include "shared_layout.hpp"

namespace ringfeed::tools {
namespace {

template <class Number>
double as_figure(Number number) {
  return static_cast<double>(number);
}

double bytes_through(const SegmentFile& file, const QueueHeader& header, ItemRef item) {
  if (item.place() == 0 || item.lane() >= file.geometry().lanes)
    return as_figure(header.origin.bytes.load());
  Node node;
  file.read(lane_offset(file.geometry(), item.lane()) + nodes_offset(file.geometry()) +
                item.slot() * sizeof node,
            node);
  return as_figure(node.bytes.load());
}

void read_queue(const Channel& segment, const Header& common, PatternReport& report) {
  const SegmentFile& file = segment.file;
  const Geometry& geometry = file.geometry();
  QueueHeader header;
  file.read(pattern_header_offset(geometry), header);
  const ItemRef head{header.head};
  const ItemRef tail = ItemRef{header.tail}.after(head) < 0 ? head : ItemRef{header.tail};

  std::map<std::uint32_t, std::size_t> out;  // By seat.
  std::size_t unfinished = 0;
  std::size_t returned = 0;
  std::vector<Node> nodes(queue_slots);
  for (std::uint32_t lane = 0; lane < geometry.lanes; ++lane) {
    if ((common.lanes_in_use[lane / 64] >> (lane % 64) & 1U) == 0) continue;
    file.read_bytes(lane_offset(geometry, lane) + nodes_offset(geometry),
                    std::as_writable_bytes(std::span(nodes)));
    std::size_t waiting = 0;
    for (const Node& node : nodes) {
      const ItemState state = ItemState::unpack(node.state);
      if (state.is_out()) ++out[state.seat];
      unfinished += state.is_out() ? 1 : 0;
      returned += state.phase == Phase::returned ? 1 : 0;
      waiting += state.phase == Phase::waiting ? 1 : 0;
    }
    if (!file.is_locked(lane_byte(lane))) continue;
    LaneControl control;
    file.read_control(lane, control);
    report.members.push_back({"producer", read_party(segment, control.party, lane_byte(lane), true),
                              Figures{{"waiting", as_figure(waiting)}}});
  }
  for (std::uint32_t seat = 0; seat < max_consumers; ++seat) {
    if (header.pids[seat] == 0) continue;
    const bool is_present = file.is_locked(consumer_byte(seat));
    if (!is_present && out[seat] == 0) continue;
    const Party party{header.pids[seat].load(), 0, 0};
    PartyReading consumer = read_party(segment, party, consumer_byte(seat), is_present);
    if (!is_present) consumer.state = State::dead;
    report.members.push_back({"consumer", consumer, Figures{{"unfinished", as_figure(out[seat])}}});
  }

  const bool is_joinable = header.rules.joinable != 0;
  const double waiting_bytes =
      bytes_through(file, header, tail) - bytes_through(file, header, head);
  report.figures = {{"waiting", as_figure(tail.after(head)) + as_figure(returned)},
                    {"maxsize", as_figure(header.rules.maxsize)},
                    {"waiting_bytes", std::max(waiting_bytes, 0.0)},
                    {"capacity_bytes", as_figure(entry_limit(geometry))},
                    {"put", as_figure(tail.position())},
                    {"got", as_figure(head.position())},
                    {"unfinished", as_figure(unfinished)},
                    {"lost", as_figure(header.lost.load())}};
  if (!is_joinable) return;
  report.figures.emplace_back("unreported",
                              std::max(report["lost"] - as_figure(header.reported.load()), 0.0));
  report.figures.emplace_back("redeliveries", as_figure(header.rules.deliveries) - 1);
}

void read_stream(const Channel& segment, const Header& common, PatternReport& report) {
  const SegmentFile& file = segment.file;
  // A publisher locks before it says that it is there, and says that it has closed before it
  // unlocks.
  const bool was_locked = file.is_locked(lane_byte(0));
  StreamHeader header;
  file.read(pattern_header_offset(file.geometry()), header);
  const auto publishing = std::bit_cast<Publishing>(header.publishing.load());
  const bool is_present = was_locked || file.is_locked(lane_byte(0));
  LaneControl control;
  file.read_control(0, control);
  PartyReading publisher = read_party(segment, control.party, lane_byte(0), is_present);
  if (!is_present) publisher.state = publishing.is_open != 0 ? State::dead : State::closed;
  report.members.push_back({"publisher", publisher, {}});

  const double frames = as_figure(control.head.load());
  const std::vector<BlockSlot> blocks = file.block_table(0);
  for (std::uint32_t index = 0; index < file.geometry().seats; ++index) {
    if (!file.is_locked(held_seat_byte(index))) continue;
    const Seat& seat = common.seats[index];
    PartyReading subscriber = read_party(segment, seat.party, held_seat_byte(index), true);
    if (seat.party.pid == 0) subscriber.state = State::closed;
    std::set<std::uint64_t> held;
    for (const BlockSlot& block : blocks) {
      if ((block.holders >> index & 1U) != 0) held.insert(block.entry);
    }
    const double seen = as_figure(control.cursors[index].tail.load());
    report.members.push_back(
        {"subscriber", subscriber,
         Figures{{"seat", index},
                 {"received", as_figure(seat.deliveries.datasets.load())},
                 {"behind", std::max(frames - seen, 0.0)},
                 {"held", as_figure(held.size())},
                 {"copied_bytes", as_figure(seat.deliveries.copied_bytes.load())}}});
  }
  report.figures = {{"frames", frames},
                    {"keep", header.rules.keep},
                    {"borrow", header.rules.borrow},
                    {"max_subscribers", file.geometry().seats},
                    {"quiet_seconds", age_of(header.sent_at_ns).value_or(0)}};
}

}  // namespace

PatternReport read_pattern(const Channel& segment) {
  PatternReport report;
  report.pattern = segment.file.geometry().pattern;
  report.name = segment.name;
  report.path = segment.path;
  Header common;
  segment.file.read_header(common);
  (report.pattern == Pattern::queue ? read_queue : read_stream)(segment, common, report);
  std::set<pid_t> users;
  for (const Opening& opening : segment.openings) users.insert(opening.pid);
  report.figures.emplace_back("users", as_figure(users.size()));
  report.figures.emplace_back("memory_bytes", as_figure(segment.file.status().st_blocks) * 512);
  return report;
}

}  // namespace ringfeed::tools
