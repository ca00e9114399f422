#include "seat_reader.hpp"

#include <thread>

#include "block_pool.hpp"
#include "fail.hpp"
#include "window.hpp"

namespace ringfeed::detail {
namespace {

// A receiver that has just caught up with a stream would take from its sender the very cache line
// that it is writing, once for each record. It keeps away this long instead. One that got a single
// entry since its last wait is being answered, and looks at once.
constexpr Nanoseconds catch_up_pause = std::chrono::microseconds(2);
// Each pause ends with a few cache misses, so a flood does better with fewer and longer ones.
constexpr Nanoseconds flood_pause = std::chrono::microseconds(6);
constexpr std::uint64_t least_flood = 16;  // Entries between two waits.

}  // namespace

SeatReader::SeatReader(std::string_view name, const Settings& settings)
    : address_(name),
      claim_(claim_seat(address_, settings)),
      geometry_(claim_.segment->geometry()),
      header_(claim_.segment->header()),
      handle_(address_.handle(claim_.segment->file())),
      keeps_bookmarks_(settings.succession != Succession::none &&
                       seat().succession.load(std::memory_order_relaxed) != Succession::none),
      sleeper_(seat().bell, seat().party),
      lanes_(geometry_.lanes) {
  found_.reserve(geometry_.lanes);
  active_.reserve(geometry_.lanes);
  if (is_late()) ring_senders();  // They were held while it found its place.
}

std::uint64_t SeatReader::missed_records() const noexcept {
  std::uint64_t records = 0;
  for (const Missed& lane : claim_.missed) records += lane.records;
  return records;
}

const std::vector<LaneReader*>& SeatReader::find_lanes() {
  if (origin_.inherited() || closed_) refuse();
  Segment& segment = *claim_.segment;
  for (std::uint32_t word = 0; word * 64 < geometry_.lanes; ++word) {
    for (std::uint64_t fresh = segment.lanes_in_use(word) & ~found_bits_[word]; fresh != 0;
         fresh &= fresh - 1) {
      const auto bit = static_cast<std::uint32_t>(std::countr_zero(fresh));
      if (const std::uint32_t index = word * 64 + bit; index < geometry_.lanes) add_lane(index);
    }
  }
  return found_;
}

void SeatReader::add_lane(std::uint32_t index) {
  std::uint64_t& found_word = found_bits_[index / 64];
  const std::uint64_t bit = std::uint64_t{1} << (index % 64);
  try {
    // An only seat need not stay locked for its leases, as its senders stop when it closes.
    lanes_[index] = std::make_unique<LaneReader>(*claim_.segment, index, claim_.seat, ringer_,
                                                 geometry_.seats > 1 ? claim_.locks : nullptr);
  } catch (const Error& error) {
    if (error.code() != Errc::corrupt_segment) throw;
    found_word |= bit;  // It is reported once, and never read.
    throw LaneError(Errc::corrupt_segment, error.what(), index, false);
  }
  if (keeps_bookmarks_) lanes_[index]->start_at_bookmark();
  if (is_late()) lanes_[index]->start_late(claim_.inherited[index], claim_.missed[index]);
  found_word |= bit;
  found_.push_back(lanes_[index].get());
}

LaneReader* SeatReader::find_fairly() {
  while (true) {
    while (turn_ < active_.size()) {
      if (active_[turn_]->ready()) return active_[turn_];
      active_.erase(active_.begin() + static_cast<std::ptrdiff_t>(turn_));
    }
    turn_ = 0;
    // Sweeping after every round would make many idle lanes slow a busy one.
    if (active_.empty() || (turns_ - turns_at_sweep_) * 4 >= found_.size()) {
      active_.clear();
      for (LaneReader* reader : find_lanes()) {
        if (reader->ready()) active_.push_back(reader);
      }
      turns_at_sweep_ = turns_;
      if (active_.empty()) return nullptr;
    }
  }
}

LaneReader* SeatReader::await(Deadline& deadline, std::uint32_t only) {
  LaneReader* reader = nullptr;
  const auto ready = [&] {
    if (probe_timer_.is_due()) probe();
    if (found_.size() != lanes_.size()) find_lanes();
    reader = find(only);
    return reader != nullptr || stopped() || interrupted() || is_cut_off(only);
  };
  // The first look may have been too quick to find a new lane or a death.
  if ((!deadline.may_wait() || found_.size() != lanes_.size()) && ready()) return reader;
  const std::uint64_t taken = turns_ - std::exchange(turns_at_wait_, turns_);
  const bool flooded = taken >= least_flood && geometry_.depth == 0;
  sleeper_.wait(ready, deadline,
                flooded     ? flood_pause
                : taken > 1 ? catch_up_pause
                            : Nanoseconds::zero());
  return reader;
}

void SeatReader::fail_stopped() const { fail(Errc::stopped, "{} was stopped", label()); }

// The senders that had joined go on, and their deaths are still noticed.
bool SeatReader::is_cut_off(std::uint32_t only) const {
  if (name_was_removed_ == false) return false;
  const bool has_sender = std::ranges::any_of(found_, [&](const LaneReader* reader) {
    return reader->expects_entries() && (only == any_lane || only == reader->index());
  });
  // It is looked for once after each probe, and never in the steady state.
  if (!name_was_removed_) name_was_removed_ = !has_sender && address_.was_removed(*claim_.segment);
  return !has_sender && *name_was_removed_;
}

void SeatReader::require_reachable(std::uint32_t only) const {
  if (is_cut_off(only) && !interrupted())
    claim_.segment->fail_name_removed("the sender that it awaits cannot find it");
}

void SeatReader::probe() {
  // Each look walks the kernel's list of all the locks, so hundreds would be a burden to an idle
  // core.
  probe_timer_.restart(found_.size() > 64 ? 3 : 1);
  name_was_removed_.reset();
  for (LaneReader* reader : find_lanes()) reader->probe(*claim_.locks);
}

void SeatReader::stop() noexcept {
  if (origin_.inherited()) return;
  header_.raise({.taken = 0, .closed = 0, .dead = 0, .stopped = 1});
  for (std::uint32_t each = 0; each < geometry_.seats; ++each)
    ringer_.ring(header_.seats[each].bell);
  ring_senders();
}

void SeatReader::set_interrupted(bool interrupted) noexcept {
  interrupted_.store(interrupted, std::memory_order_relaxed);
  if (interrupted) ringer_.ring(seat().bell);
}

void SeatReader::ring_senders() const noexcept {
  for (std::uint32_t index = 0; index < geometry_.lanes; ++index) {
    ringer_.ring(claim_.segment->sender_bell(index));
  }
}

void SeatReader::rule_out_successor() noexcept {
  if (!origin_.inherited() && !abandoned_)
    seat().succession.store(Succession::none, std::memory_order_relaxed);
}

void SeatReader::close() noexcept {
  if (closed_ || origin_.inherited()) return;
  closed_ = true;
  rule_out_successor();
  current_ = flooding_ = nullptr;
  if (abandoned_) return leave_seat_vacant();
  seat().begin_change();  // It guides no newcomer from here on.
  // Its batches move to private memory, so that its seat's next receiver finds no block held.
  const bool others_attend = (header_.flags().attending() & ~(1U << claim_.seat)) != 0;
  for (auto& reader : lanes_) {
    if (others_attend && reader && reader->loans()) reader->loans()->recall();
    reader.reset();
  }

  const auto bit = static_cast<std::uint16_t>(1U << claim_.seat);
  header_.raise({.taken = 0, .closed = bit, .dead = 0, .stopped = 0});
  claim_.locks->release(open_seat_byte(claim_.seat));
  ring_senders();
  if (!header_.flags().any_attending()) free_idle_blocks();
  address_.leave(*claim_.segment, *claim_.locks);
}

void SeatReader::abandon() noexcept {
  if (origin_.inherited()) return;
  abandoned_ = true;
  for (const LaneReader* reader : found_) {
    if (reader->loans()) reader->loans()->disown();
  }
}

// A successor frees whatever was lent, so batches that live on here cannot stay in their blocks.
void SeatReader::leave_seat_vacant() noexcept {
  Window::make_all_private(claim_.segment.get());
  bool is_wanted = seat().succession.load(std::memory_order_relaxed) == Succession::expected;
  for (std::uint32_t index = 0; index < geometry_.lanes; ++index) {
    std::unique_ptr<LaneReader>& reader = lanes_[index];
    is_wanted |= reader ? reader->leaves_records() : claim_.segment->lane_in_use(index);
    const std::shared_ptr<Loans> loans = reader ? reader->loans() : nullptr;
    reader.reset();
    // Another thread may be in the middle of dropping one.
    while (loans && loans->any_lent()) std::this_thread::yield();
  }
  claim_.locks->release(0, 0);
  if (!is_wanted) address_.leave(*claim_.segment, *claim_.locks);
}

// A batch that someone keeps would keep the whole file with it. Senders that are still there free
// their own blocks as they leave.
void SeatReader::free_idle_blocks() noexcept {
  Segment& segment = *claim_.segment;
  for (std::uint32_t index = 0; index < geometry_.lanes; ++index) {
    try {
      if (segment.lane_in_use(index))
        trim_if_vacant(segment, segment.map_lane(index, Pages::expect));
    } catch (const std::exception&) {
      // A corrupt lane's blocks go when the file does.
    }
  }
}

void SeatReader::refuse() const {
  origin_.require("receiver");
  fail(Errc::invalid_argument, "the receiver is closed; make a new one");
}

}  // namespace ringfeed::detail
